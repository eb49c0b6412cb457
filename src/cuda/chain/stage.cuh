// From a tile's values to a step's operand in shared memory: the norm, the padding and `pre`.
#pragma once

#include "cuda/chain/cells.cuh"
#include "cuda/chain/range.cuh"
#include "cuda/chain/terms.cuh"

namespace atrous::cuda::chains {

/// Where the lane's row of a store lies in an operand. One store takes 16 columns of two planes.
template <int Fold>
__device__ unsigned place_in_planes(const Share<Fold>& share) {
  const int plane = share.parity * 4 + share.first_channel / 8 + lane_index() / 8 % 2;
  const int column = lane_index() / 16 * 8 + lane_index() % 8;
  return kept_in_register(plane * plane_bytes + column * 16);
}

/// `Gauge` is Extremes or FadedExtremes.
template <class Gauge>
struct Stager {
  const Values& values;
  Affine norm;
  ThreadCells cells;
  int group_count;
  const Leak& pre;
  Gauge gauge;

  /// Writes the thread's part of the planes, times `factor`, and measures that part.
  __device__ __forceinline__ Extremes as_halves(float factor, SharedAddress place) const {
    const Affine scaled = norm.times(factor * pre.gain);
    Gauge extremes = gauge;
    for_each_value(group_count, [&](int first) {
      if (first % 8 != 0) return;
      const Words halves = make_chunk<__half>([&](int i) {
        const float value = cells.is_input(first + i) ? scaled.of(values, first + i) : 0;
        extremes.add(value, first + i);
        return fmaf(fabsf(value), pre.tilt, value);
      });
      ptx::store_matrices<true>(place + column_of(first) * 16, halves);
    });
    ptx::fence_async_proxy();
    return extremes.under(scaled.factors);
  }

  /// Without a factor.
  [[nodiscard]] __device__ __forceinline__ Extremes measure() const {
    Gauge extremes = gauge;
    for_each_value(group_count,
                   [&](int i) { extremes.add(cells.is_input(i) ? norm.of(values, i) : 0, i); });
    return extremes.under(norm.factors);
  }

  /// For gradients, which fade out along a row by more than fp16's range.
  [[nodiscard]] __device__ __forceinline__ Extremes measure_channels() const {
    Extremes of_half[2];
    for_each_value(group_count, [&](int i) {
      of_half[half_of(i)].add(cells.is_input(i) ? norm.of(values, i) : 0, i);
    });
    return Extremes::of_channels(of_half);
  }

  /// Writes a row for each channel. `units` undo the powers of two in the norm.
  template <int Fold>
  __device__ __forceinline__ void as_floats(const float (&units)[2], int channels,
                                            const Share<Fold>& share, Shared& shared) const {
    const bool is_absent[2]{share.channel(0) >= channels, share.channel(1) >= channels};
    const float slope = pre.slope;
    __syncthreads();
    for_each_in_rows(group_count, share, shared, [&](int i, float& place) {
      const float value = norm.of(values, i) * units[half_of(i)];
      const bool is_zero =
          is_absent[half_of(i)] | !cells.is_input(i) | ((value < 0) & (slope == 0));
      place = is_zero ? 0 : LeakyRelu{slope}.value(value);
    });
  }
};

}  // namespace atrous::cuda::chains
