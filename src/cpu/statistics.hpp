#pragma once

#include "atrous/atrous.hpp"
#include "cpu/tiling.hpp"
#include "plan/workspace.hpp"

namespace atrous::cpu {

/// One pair of sums for each channel and tile, added in a fixed order.
class PartialSums {
 public:
  PartialSums(int64_t channels, int64_t tiles, WorkspaceCarver& carver)
      : channels_(channels), tiles_(tiles), sums_(carver.take<SumPair>(channels * tiles)) {}

  void set(int64_t channel, int64_t tile, SumPair sums) const {
    sums_[tile * channels_ + channel] = sums;
  }
  [[nodiscard]] SumPair total(int64_t channel) const;

 private:
  int64_t channels_;
  int64_t tiles_;
  SumPair* sums_;
};

/// The forward half of the norm.
class Statistics {
 public:
  Statistics(const Microkernels& micro, const Problem& problem, WorkspaceCarver& carver);

  void measure(Signal x, double* moments, const Context& context) const;
  /// Returns each channel's norm, or null without one. Updates the running statistics.
  [[nodiscard]] const ChannelNorm* prepare_norm(const ForwardArgs& args,
                                                const Context& context) const;

 private:
  void update_running(const ForwardArgs& args) const;

  const Microkernels& micro_;
  const Problem& problem_;
  PartialSums partial_sums_;
  double* moments_;
  ChannelNorm* norm_;
};

}  // namespace atrous::cpu
