#pragma once

#include "cpu/simd/patch_kernels.hpp"

// The work before and after the multiplications of the paired form. A row is cut into runs of one
// dilation, and each position of an even run is paired with its place in the next run.
namespace atrous::cpu::ATROUS_ISA {

[[gnu::flatten]] inline void add_magnitudes(PatchShape shape, Patch source, Prologue prologue,
                                            float gain, float* totals) {
  const Normalizer normalize(prologue.norm);
  const Floats factor = broadcast(gain);
  for_each_place(shape, [=](auto place) {
    const Floats active = activate(prologue.activation, normalize(place.read(source)));
    const auto magnitude = (Floats)((Bits)active & 0x7fffffff);
    float* const total = totals + place.index(shape.length);
    store(total, multiply_add(magnitude, factor, load(total)));
  });
}

/// The even runs of two vectors, or with `odd` the others.
template <int run, int odd, int... lane>
inline Floats unzip(Floats low, Floats high, std::integer_sequence<int, lane...> /*lanes*/) {
  return shuffle<((lane / run * 2 + odd) * run + lane % run)...>(low, high);
}

/// One half of the runs of two vectors, taken in turn.
template <int64_t run, int half, int... lane>
inline Floats zip(Floats even, Floats odd, std::integer_sequence<int, lane...> /*lanes*/) {
  return shuffle<(lane / run % 2 * lanes + half * lanes / 2 + lane / run / 2 * run +
                  lane % run)...>(even, odd);
}

template <int run = lanes / 2>
inline void separate_runs(const float* row, int64_t dilation, int64_t pairs, float* even,
                          float* odd) {
  if constexpr (run == 0) {
    // A run's last vector spills into the next run, which is written later.
    for (int64_t start = 0; start < pairs; start += dilation) {
      for (int64_t t = start; t < start + dilation; t += lanes) {
        store(even + t, load(row + start + t));
        store(odd + t, load(row + start + t + dilation));
      }
    }
  } else if (dilation == run) {
    for (int64_t t = 0; t < pairs; t += lanes) {
      const Floats low = load(row + 2 * t);
      const Floats high = load(row + 2 * t + lanes);
      store(even + t, unzip<run, 0>(low, high, EachLane{}));
      store(odd + t, unzip<run, 1>(low, high, EachLane{}));
    }
  } else {
    separate_runs<run / 2>(row, dilation, pairs, even, odd);
  }
}

[[gnu::flatten]] inline void split_pairs(const float* row, int64_t dilation, int64_t pairs,
                                         float* planes, int64_t stride) {
  float* const a = planes + plane_a * stride;
  float* const b = planes + plane_b * stride;
  separate_runs(row, dilation, pairs, a, b);
  for (int64_t t = 0; t < pairs - dilation; t += lanes) {
    const Floats middle = load(b + t);
    store(planes + plane_a_minus_b * stride + t, load(a + t) - middle);
    store(planes + plane_c_minus_b * stride + t, load(a + t + dilation) - middle);
  }
}

template <int run = lanes / 2>
[[gnu::flatten]] inline void merge_pairs(const float* sums, int64_t stride, int64_t dilation,
                                         int64_t pairs, float* row) {
  const auto first = [=](int64_t t) { return load(sums + t) + load(sums + stride + t); };
  const auto second = [=](int64_t t) { return first(t + stride); };
  if constexpr (run == 0) {
    for (int64_t start = 0; start < pairs; start += dilation) {
      const int64_t end = start + dilation;
      for (int64_t t = start; t < end; t += lanes) store(row + start + t, first(t));
      for (int64_t t = start; t < end; t += lanes) store(row + end + t, second(t));
    }
  } else if (dilation == run) {
    for (int64_t t = 0; t < pairs; t += lanes) {
      const Floats even = first(t);
      const Floats odd = second(t);
      store(row + 2 * t, zip<run, 0>(even, odd, EachLane{}));
      store(row + 2 * t + lanes, zip<run, 1>(even, odd, EachLane{}));
    }
  } else {
    merge_pairs<run / 2>(sums, stride, dilation, pairs, row);
  }
}

}  // namespace atrous::cpu::ATROUS_ISA
