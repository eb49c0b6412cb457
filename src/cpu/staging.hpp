#pragma once

#include "atrous/problem.hpp"
#include "cpu/prefetcher.hpp"
#include "cpu/tiling.hpp"

namespace atrous::cpu {

/// What a convolution reads: pad(pre(norm(signal))).
struct ConvInput {
  Signal signal{};
  DataType type = DataType::f32;
  int64_t length = 0;
  int64_t kernel_size = 1;
  int64_t dilation = 1;
  int64_t pad_left = 0;  ///< Negative crops.
  const ChannelNorm* norm = nullptr;
  Activation pre{};

  [[nodiscard]] int64_t span() const { return (kernel_size - 1) * dilation; }
  [[nodiscard]] Prologue prologue(int64_t channel) const {
    return {norm == nullptr ? ChannelNorm{0, 1, 0, 1} : norm[channel], pre};
  }

  /// The taps that read more than padding for these output positions.
  [[nodiscard]] Range live_taps(Range positions) const;
  /// Queues what the last tap reads for `tile`. Earlier tiles have read the rest.
  void prefetch(Tile tile, Range channels, Prefetcher& prefetcher, Repeats repeats = {}) const;
  /// Writes the channels as floats. The window's positions may reach into the padding.
  void stage(const Microkernels& micro, Tile window, Range channels, float* staged,
             int64_t channel_stride) const;
};

ConvInput forward_input(const Problem& problem, Signal x, const ChannelNorm* norm);

/// Copies a tile's input into floats, with norm, activation and padding applied, so that each step
/// (a tap of a channel) finds its values side by side.
class Stager {
 public:
  /// For tiles no larger than `largest`, and at most `taps` taps at a time.
  Stager(const Microkernels& micro, const ConvInput& input, Tile largest, int64_t taps);

  [[nodiscard]] int64_t tap_stride() const { return tap_stride_; }
  [[nodiscard]] int64_t channel_stride() const { return channel_stride_; }

  /// Where a step's values start. Both count from the first that is staged.
  [[nodiscard]] std::int32_t offset(int64_t channel, int64_t tap) const {
    return static_cast<std::int32_t>(channel * channel_stride_ + tap * tap_stride_);
  }
  void stage(Tile tile, Range channels, Range taps, float* staged) const;

 private:
  const Microkernels& micro_;
  ConvInput input_;
  bool taps_overlap_;  // One window with a halo serves all taps. Otherwise each has its own.
  int64_t tap_stride_;
  int64_t channel_stride_;
};

}  // namespace atrous::cpu
