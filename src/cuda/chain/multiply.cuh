// A step's convolution in fp16, by wgmma. A tap is an offset into the operand's planes.
#pragma once

#include <utility>

#include "cuda/chain/weight_ring.cuh"
#include "cuda/ptx/wgmma_prefix.cuh"

namespace atrous::cuda::chains {

/// Reading the weights takes as long as multiplying this many groups.
inline constexpr int least_groups = 2;

/// Refills the previous step's last slot, and leaves its own to the next step.
template <int Fold, int Groups, int Slices>
__device__ __forceinline__ void multiply_turns(Values& sums, const Step& step, WeightRing& ring,
                                               SharedAddress planes) {
  constexpr WeightLayout layout{.fold = Fold, .slices = Slices};
  // Descriptors count in 16 bytes, which is a column of a plane. `cell` includes the operand's.
  unsigned cell = Fold * ptx::matrix_start(planes, plane_bytes) + step.shift;
  int advance = step.advances[0];
  int next_advance = step.advances[1];
  int turn = 0;
  ptx::pin(sums);
#pragma unroll 1
  do {
    const bool is_first_fill = turn == 0;
    int turns_left = min(step.turns_per_fill, step.turns - turn);
    unsigned weights = ptx::matrix_start(ring.await(), 128);
#pragma unroll 1
    do {
      const unsigned inputs = cell / Fold + cell % Fold * 4 * columns;
      ptx::wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < Slices; ++slice) {
        ptx::wgmma_prefix<Groups>(
            sums, ptx::matrix_descriptor(weights + slice * 16, layout.eight_rows_bytes()),
            ptx::matrix_descriptor(inputs + slice * 2 * columns, 128), slice > 0 || turn > 0);
      }
      ptx::wgmma_commit();
      weights += layout.block_bytes() / 16;
      cell += advance;
      if (Fold == 2) advance = std::exchange(next_advance, advance);
      ++turn;
    } while (--turns_left > 0);
    if (!is_first_fill) {
      ptx::wgmma_wait<1>();
      __syncthreads();
    }
    ring.refill();
  } while (turn != step.turns);
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
}

/// Picks the loop for this many groups and slices.
template <int Fold, int Groups = groups, int Slices = rows / Fold / depth>
__device__ __forceinline__ void multiply(Values& sums, int group_count, const Step& step,
                                         WeightRing& ring, SharedAddress planes) {
  if constexpr (Groups == groups && Slices > 1) {
    if (step.slices < Slices) {
      return multiply<Fold, Groups, Slices / 2>(sums, group_count, step, ring, planes);
    }
  }
  if constexpr (Groups > least_groups) {
    if (group_count < Groups) {
      return multiply<Fold, Groups - 1, Slices>(sums, group_count, step, ring, planes);
    }
  }
  multiply_turns<Fold, Groups, Slices>(sums, step, ring, planes);
}

}  // namespace atrous::cuda::chains
