#pragma once

#include "cpu/spectral_plan.hpp"
#include "plan/workspace.hpp"

namespace atrous::cpu {

/// dweight by Fourier transforms. It is the spectral form with segments of dy as its filters, and
/// sums over segments in place of channels. A task sums one block of the weights over one share of
/// the tiles, and the shares are then added in order.
class SpectralWeightGradient {
 public:
  SpectralWeightGradient(const ConvJob& job, const ConvInput& dy, const SpectralGradientPlan& plan,
                         WorkspaceCarver& carver);

  /// False, with nothing written, if the result would be inaccurate or not finite.
  [[nodiscard]] bool run(MutableArray dweight, const Context& context) const;

 private:
  class Task;

  [[nodiscard]] int64_t weight_count() const {
    return job_.shape.out_channels * job_.weight_stride();
  }
  void add_shares(Range weights, MutableArray dweight) const;

  const ConvJob& job_;
  const ConvInput& dy_;
  SpectralGradientPlan plan_;
  int64_t hop_;  // From a segment to the next of its residue.
  Tiling tiles_;
  Partition shares_;
  float* partial_sums_;  // [share][output][channel][tap]
};

}  // namespace atrous::cpu
