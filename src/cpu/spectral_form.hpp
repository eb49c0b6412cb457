#pragma once

#include "cpu/spectral_plan.hpp"

namespace atrous::cpu {

/// The convolution by overlapping Fourier transforms, with vectors along the channels. At each
/// frequency it is one complex matrix product, so an output costs about two multiplications for
/// each input channel, whatever the kernel size.
///
/// A transform spreads each input's rounding errors, and any NaN, over its whole segment. So a tile
/// is left to the direct form unless each position that it reads has much the same finite
/// magnitude: the sum of its channels' absolute values, each times that of the channel's weights.
class SpectralForm {
 public:
  SpectralForm(const ConvJob& job, const SpectralPlan& plan);

  [[nodiscard]] int64_t tile_count() const { return tiles_.count(); }
  [[nodiscard]] int64_t workspace_floats() const;

  void run(Array weight, float* workspace, const Epilogue& epilogue, const Context& context) const;

 private:
  struct Filters;
  class Task;

  [[nodiscard]] int64_t round_groups() const;
  void transform_filters(Array weight, const Filters& filters, int64_t group, Range channels) const;

  ConvJob job_;
  SpectralPlan plan_;
  Tiling tiles_;
  int64_t hop_;  // From a segment to the next of its residue.
  int64_t filter_frequency_stride_;
  int64_t filter_group_stride_;
};

}  // namespace atrous::cpu
