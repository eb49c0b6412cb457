// A tile in a warpgroup's registers, in wgmma's order, and the elementwise work on it.
#pragma once

#include "cuda/core/element.cuh"
#include "cuda/ptx/predicated.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "plan/chain_job.hpp"

namespace atrous::cuda::chains {

using namespace atrous::chain;

inline constexpr int threads = 128;
inline constexpr int warps = threads / 32;
inline constexpr int thread_values = rows * columns / threads;
/// Elementwise work takes two groups at a time: a branch costs as much as a dozen values.
inline constexpr int section_groups = 2;
inline constexpr int section_values = thread_values / groups * section_groups;

using Values = float[thread_values];

/// A thread holds two channels, 8 apart, and two neighbours of every 8 columns.
constexpr int half_of(int value) { return value / 2 % 2; }
constexpr int column_of(int value) { return value / 4 * 8 + value % 2; }

/// Keeps ptxas from working out a word again on every step, which takes longer than a step's norm.
__device__ inline unsigned kept_in_register(unsigned word) {
  return __shfl_xor_sync(all_lanes, word, 0);
}

/// Which part of a tile a thread holds.
template <int Fold>
struct Share {
  int warp = warp_index();
  int first_channel = warp % (warps / Fold) * 16;  ///< Of the warp.
  int parity = Fold == 2 && warp < 2 ? 1 : 0;      ///< Of the warp's cells, if folded.

  __device__ void sync() const { __syncthreads(); }

  [[nodiscard]] __device__ int channel(int half) const {
    return first_channel + lane_index() / 4 + 8 * half;
  }
  static constexpr int first_cell_of(int quarter, int parity) {
    return quarter * 2 * Fold + parity;
  }
  [[nodiscard]] __device__ int first_cell() const {
    return first_cell_of(lane_index() % 4, parity);
  }
  /// Counted from the first.
  static constexpr int cell_of(int value) { return column_of(value) * Fold; }
};

/// Visits the index of each value of at least so many groups. Unrolled, so that the indices are
/// constants and the values can be registers.
template <class Visit>
__device__ __forceinline__ void for_each_value(int group_count, Visit visit) {
#pragma unroll
  for (int section = 0; section < groups / section_groups; ++section) {
    if (section > 0 && section * section_groups >= group_count) break;
#pragma unroll
    for (int i = 0; i < section_values; ++i) visit(section * section_values + i);
  }
}

__device__ __forceinline__ void copy(const Values& from, Values& to) {
  for_each_value(groups, [&](int i) { to[i] = from[i]; });
  ptx::pin(to);  // Or a conditional copy becomes selections, which always run.
}

__device__ __forceinline__ void activate(Values& values, int group_count, Activation activation) {
  if (is_identity(activation)) return;
  if (is_relu(activation)) {
    for_each_value(group_count, [&](int i) { values[i] = ptx::relu(values[i]); });
  } else {
    with_kind(activation, [&](auto function) {
      for_each_value(group_count, [&](int i) { values[i] = function.value(values[i]); });
    });
  }
}

}  // namespace atrous::cuda::chains
