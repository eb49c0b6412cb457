#include "cpu/staging.hpp"

namespace atrous::cpu {

Range ConvInput::live_taps(Range positions) const {
  const auto taps_below = [&](int64_t reach) {
    if (reach <= 0) return int64_t{0};
    return reach > (kernel_size - 1) * dilation ? kernel_size : ceil_div(reach, dilation);
  };
  const int64_t first = taps_below(pad_left - (positions.end() - 1));
  return {first, taps_below(pad_left + length - positions.first) - first};
}

void ConvInput::prefetch(Tile tile, Range channels, Prefetcher& prefetcher, Repeats repeats) const {
  tile.positions.first += (kernel_size - 1) * dilation - pad_left;
  prefetcher.add(signal, type, {tile.samples, intersect({0, length}, tile.positions)}, channels,
                 repeats);
}

void ConvInput::stage(const Microkernels& micro, Tile window, Range channels, float* staged,
                      int64_t channel_stride) const {
  const Tile inside{window.samples, intersect({0, length}, window.positions)};
  const int64_t zeros_before =
      inside.positions.size == 0 ? 0 : inside.positions.first - window.positions.first;
  micro.stage(inside.shape(type),
              {inside.of(signal, type, channels.first), channels.size, signal.channel_stride,
               norm == nullptr ? nullptr : norm + channels.first, pre},
              {staged, channel_stride, zeros_before, window.positions.size});
}

ConvInput forward_input(const Problem& problem, Signal x, const ChannelNorm* norm) {
  return {.signal = x,
          .type = problem.type,
          .length = problem.length,
          .kernel_size = problem.kernel_size,
          .dilation = problem.dilation,
          .pad_left = problem.pad_left,
          .norm = norm,
          .pre = problem.pre};
}

Stager::Stager(const Microkernels& micro, const ConvInput& input, Tile largest, int64_t taps)
    : micro_(micro),
      input_(input),
      taps_overlap_(largest.samples.size == 1 && input.dilation <= largest.size() + max_lanes),
      tap_stride_(taps_overlap_ ? input.dilation : padded_stride(largest.size())),
      channel_stride_(padded_stride((taps - 1) * tap_stride_ + largest.size())) {}

void Stager::stage(Tile tile, Range channels, Range taps, float* staged) const {
  const int64_t first = tile.positions.first + taps.first * input_.dilation - input_.pad_left;
  if (taps_overlap_) {
    const int64_t halo = (taps.size - 1) * input_.dilation;
    input_.stage(micro_, {tile.samples, {first, tile.positions.size + halo}}, channels, staged,
                 channel_stride_);
    return;
  }
  for (int64_t tap = 0; tap < taps.size; ++tap) {
    const Tile window{tile.samples, {first + tap * input_.dilation, tile.positions.size}};
    input_.stage(micro_, window, channels, staged + tap * tap_stride_, channel_stride_);
  }
}

}  // namespace atrous::cpu
