// Undoes the folding of two taps into one matrix instruction. See plan/conv_plan.hpp. It uses
// shuffles, as wgmma leaves little of shared memory's bandwidth.
#pragma once

#include "cuda/core/element.cuh"

namespace atrous::cuda {

/// Adds lower value (b + blocks, e) to upper value (b, e), or the one a block further if `carries`.
/// Registers cannot be indexed at run time, so each distance has its own additions.
template <int Blocks = 0, int Count>
__device__ void add_lower_rows(float (&sums)[Count], int blocks, const bool (&carries)[2]) {
  if constexpr (8 * Blocks < plan::max_folded_dilation) {
    if (blocks != Blocks) return add_lower_rows<Blocks + 1>(sums, blocks, carries);
  }
#pragma unroll
  for (int i = 0; i < Count / 2 - 2 * Blocks; ++i) {
    const int upper = i / 2 * 4 + i % 2;
    const int lower = upper + 2 + 4 * Blocks;
    sums[upper] += carries[i % 2] && lower + 4 < Count ? sums[lower + 4] : sums[lower];
  }
}

/// Adds the lower rows, of the second taps, to the upper ones `dilation` columns to their left.
template <int Count>
__device__ void unfold(float (&sums)[Count], int dilation) {
  int sources[2];
  bool carries[2];
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int column = lane_index() % 4 * 2 + e + dilation % 8;
    sources[e] = lane_index() / 4 * 4 + column / 2 % 4;
    carries[e] = column >= 8;
  }
  const auto fetch = [&]<int Swap>() {
#pragma unroll
    for (int lower = 2; lower < Count; lower += 4) {
      const float first = __shfl_sync(all_lanes, sums[lower + Swap], sources[0]);
      sums[lower + 1] = __shfl_sync(all_lanes, sums[lower + 1 - Swap], sources[1]);
      sums[lower] = first;
    }
  };
  if (dilation % 2 != 0) {
    fetch.template operator()<1>();
  } else if (dilation % 8 != 0) {
    fetch.template operator()<0>();
  }
  add_lower_rows(sums, dilation / 8, carries);
}

}  // namespace atrous::cuda
