#pragma once

#include <array>
#include <functional>

#include "atrous/context.hpp"
#include "cpu/staging.hpp"
#include "pass.hpp"

// What every form of the convolution is given.
namespace atrous::cpu {

/// The most values in a filter with phases.
inline constexpr int64_t max_phased_filter = 64;

struct ConvShape {
  int64_t batch;
  int64_t in_channels;
  int64_t out_channels;
  int64_t out_length;
  bool transposed;  ///< The weights are flipped, and their two kinds of channel change places.
  /// Each tap of a filter is this many neighbouring values. Each value has a whole set of the
  /// signal's channels to itself: of the output if `transposed`, and else of the input.
  int64_t phases = 1;
  /// A layer whose phases have unequal numbers of taps runs as two jobs. Each skips the other's
  /// values: this many at the start of a filter, between its taps, and in all.
  struct Gaps {
    int64_t first = 0;
    int64_t between = 0;
    int64_t total = 0;
  } gaps{};

  [[nodiscard]] bool has_gaps() const { return gaps.total > 0; }
  [[nodiscard]] bool has_phases() const { return phases > 1 || has_gaps(); }
  /// Where a tap's first value lies in its filter.
  [[nodiscard]] int64_t place_of(int64_t tap) const {
    return gaps.first + tap * (phases + gaps.between);
  }
  /// The room that a filter's taps take. With gaps, they must be all of them.
  [[nodiscard]] int64_t room_of(int64_t taps) const { return taps * phases + gaps.total; }
  [[nodiscard]] int64_t in_phases() const { return transposed ? 1 : phases; }
  [[nodiscard]] int64_t out_phases() const { return transposed ? phases : 1; }
};

struct ConvJob {
  const Microkernels& micro;
  ConvInput input;
  ConvShape shape;

  [[nodiscard]] int64_t filter_size() const { return input.kernel_size * shape.phases; }
  [[nodiscard]] int64_t filter_stride() const { return shape.room_of(input.kernel_size); }
  /// The weights from this filter's `tap` on, which counts in the caller's order.
  [[nodiscard]] Array filter(Array weight, int64_t output, int64_t channel, int64_t tap = 0) const {
    const int64_t index = shape.transposed ? channel * shape.out_channels + output
                                           : output * shape.in_channels + channel;
    const int64_t bytes = (index * filter_stride() + tap * shape.phases) * size_of(weight.type);
    return {static_cast<const std::byte*>(weight.data) + bytes, weight.type};
  }
  /// The distance between the rows of the caller's weights.
  [[nodiscard]] int64_t weight_stride() const {
    return (shape.transposed ? shape.out_channels : shape.in_channels) * filter_stride();
  }
  /// Queues what `stage_weights` would read.
  void prefetch_weights(Array first, int64_t rows, int64_t length, Prefetcher& prefetcher) const {
    prefetcher.add({first.data, 0, weight_stride()}, first.type, {{0, 1}, {0, length}}, {0, rows});
  }
  /// Copies the start of `rows` of those rows as floats.
  void stage_weights(Array first, int64_t rows, int64_t length, float* staged,
                     int64_t stride) const {
    micro.stage({first.type, 1, length}, {{first.data, 0}, rows, weight_stride(), nullptr, {}},
                {staged, stride, 0, length});
  }

  /// Stages the channels of one phase after another.
  void stage_input(const Stager& stager, Tile tile, Range channels, Range taps,
                   float* staged) const {
    for (int64_t phase = 0; phase < shape.in_phases(); ++phase) {
      stager.stage(tile, {phase * shape.in_channels + channels.first, channels.size}, taps,
                   staged + phase * channels.size * stager.channel_stride());
    }
  }
  /// Calls visit(offset, tap, index) for what `stage_input` staged, and its index among an output's
  /// weights, in their order.
  template <class Visit>
  void for_each_step(const Stager& stager, int64_t channels, int64_t taps,
                     const Visit& visit) const {
    const int64_t rows = shape.in_phases() * channels;
    for (int64_t channel = 0; channel < channels; ++channel) {
      for (int64_t tap = 0; tap < taps; ++tap) {
        int64_t index = channel * shape.room_of(taps) + shape.place_of(tap);
        for (int64_t row = channel; row < rows; row += channels)
          visit(stager.offset(row, tap), tap, index++);
      }
    }
  }
};

/// The source of a layer that has its own weights.
pass::Derivation plain_source(const Problem& problem, Array weight = {}, Array bias = {});

ConvJob forward_job(const Microkernels& micro, const Problem& problem,
                    const pass::Derivation& source, Signal x, const ChannelNorm* norm);
/// The same convolution of dy, with the weights flipped and transposed.
ConvJob input_gradient_job(const Microkernels& micro, const Problem& problem,
                           const pass::Derivation& source, Signal dy);

struct Epilogue {
  /// Receives each output's finished sums over a tile once, from the channel `first` on.
  std::function<void(int64_t tile_index, const Tile& tile, int64_t first, const ChannelSums& sums)>
      finish;
  std::array<Signal, 3> touched;  ///< What `finish` reads or writes, for prefetching.
};

}  // namespace atrous::cpu
