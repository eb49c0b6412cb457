// A block's shared memory.
#pragma once

#include "cuda/chain/registers.cuh"

namespace atrous::cuda::chains {

/// The operand in fp16 is eight planes. A plane has 16 bytes, or 8 channels, for each column.
/// Folded, the odd cells have the last four planes. There is room for two, so that a warp can stage
/// the next while others still multiply.
inline constexpr int plane_bytes = columns * 16;
inline constexpr int half_operand_bytes = 8 * plane_bytes;

/// The same room can hold a tile in fp32, with a row for each channel, and a head's weights.
inline constexpr int float_row_padding = 8;
template <int Fold>
inline constexpr int float_row = columns * Fold + float_row_padding;
inline constexpr int float_tile = rows * float_row<1>;

/// Threads hold the same cells if their parity and their place among four lanes are the same.
inline constexpr int cell_lanes = 8;

struct Shared {
  // Results in the halo read up to a plane before and after the operand, and are never used.
  alignas(128) std::byte ring[ring_bytes];
  alignas(128) float operand[operand_bytes / sizeof(float)];
  alignas(16) unsigned largest[warps];
  alignas(16) unsigned least[warps];
  std::uint64_t cells[max_steps][cell_lanes];
  std::uint64_t slot_is_full[max_slots];
};
static_assert(sizeof(Shared) <= shared_bytes);
static_assert(ring_bytes >= plane_bytes && operand_bytes >= 2 * half_operand_bytes + plane_bytes);
static_assert(operand_bytes >= (float_tile + rows * head_channels) * sizeof(float));

/// Visits the place of each of the thread's values in a tile of floats.
template <int Fold, class Visit>
__device__ __forceinline__ void for_each_in_rows(int group_count, const Share<Fold>& share,
                                                 Shared& shared, Visit visit) {
  float* const first = shared.operand + share.channel(0) * float_row<Fold> + share.first_cell();
  for_each_value(group_count, [&](int i) {
    visit(i, first[half_of(i) * 8 * float_row<Fold> + Share<Fold>::cell_of(i)]);
  });
}

}  // namespace atrous::cuda::chains
