// A block's shared memory.
#pragma once

#include "cuda/chain/registers.cuh"

namespace atrous::cuda::chains {

/// The operand in fp16 is eight planes. A plane has 16 bytes, or 8 channels, for each column.
/// Folded, the odd cells have the last four planes.
inline constexpr int plane_bytes = columns * 16;

/// The same room can hold a tile in fp32, with a row for each channel.
template <int Fold>
inline constexpr int float_row = columns * Fold + float_row_padding;

struct Shared {
  // Results in the halo read up to a plane before and after the operand, and are never used.
  alignas(128) std::byte ring[ring_bytes];
  alignas(128) float operand[operand_bytes / sizeof(float)];
  alignas(16) unsigned largest[warps];
  alignas(16) unsigned least[warps];
  std::uint64_t slot_is_full[max_slots];
};
static_assert(sizeof(Shared) <= shared_bytes);
static_assert(sizeof(Shared::ring) >= plane_bytes && operand_bytes >= 9 * plane_bytes);

__device__ inline SharedAddress address_of(const void* shared) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(shared));
}

}  // namespace atrous::cuda::chains
