// The copy engine fills the slots with planes and weights that are ready to multiply.
#pragma once

#include "cuda/wide/shared.cuh"
#include "plan/wide_copies.hpp"

namespace atrous::cuda::wides {

/// Asks the L2 cache for a blocked operand's lines in this tile, so that they are there in time.
__device__ __forceinline__ void prefetch_operand(const Job& job, Tile tile, int thread) {
  if (job.prefetched < 0 || job.product.weights.out_stride > 1) return;
  constexpr int line_rows = 128 / chunk_bytes;
  const Transfer& operand = job.transfers[job.prefetched];
  const int line_bits = __ffs(job.tile_rows / line_rows) - 1;
  const auto [sample, position] = job.spot_of(tile, (thread * line_rows) & (job.tile_rows - 1), 0);
  const int first = tile.column_tile * job.tile_columns;
  const int end = planes_of(min(first + job.tile_columns, job.channels), job.type);
#pragma unroll 1
  for (int plane = planes_of(first, job.type) + (thread >> line_bits); plane < end;
       plane += (32 * slots) >> line_bits) {
    const Words* const line =
        static_cast<Words*>(operand.data) + operand.chunk_at(sample, plane, position);
    ptx::prefetch_to_l2_if(operand.has(position), reinterpret_cast<std::uintptr_t>(line));
  }
}

/// A warp takes every fourth stage, and works out its copies before its slot is free.
__device__ __forceinline__ void produce(const Job& job, int slot, Shared& shared) {
  const SharedAddress is_full = address_of(&shared.slot_is_full[slot]);
  int turn = 0;
  for_each_tile(job, [&](Tile tile, int) {
#pragma unroll 1
    for (Stage stage; job.product.has(stage); stage = job.product.after(stage), ++turn) {
      if (turn % slots != slot) continue;
#pragma unroll 1
      for (int first = 0, count = 1; first < count; first += 32) {
        const Copy copy = find_copy(job, tile, stage, first + lane_index(), count);
        ptx::barrier_wait(address_of(&shared.slot_is_empty[slot]), 1 - turn / slots % 2);
        ptx::copy_bulk_if_any(address_of(shared.ring[slot]) + copy.offset, copy.from, copy.bytes,
                              is_full);
      }
      ptx::barrier_arrive(is_full);
    }
    prefetch_operand(job, tile, 32 * slot + lane_index());
  });
}

}  // namespace atrous::cuda::wides
