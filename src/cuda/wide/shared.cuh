// A block's roles, and the shared memory between them.
#pragma once

#include "cuda/core/element.cuh"
#include "cuda/ptx/wide.cuh"
#include "pass_terms.hpp"
#include "plan/wide_job.hpp"

namespace atrous::cuda::wides {

using namespace atrous::wide;

// In this order. Each producer warp fills a slot of its own.
inline constexpr int multiplier_warps = 4;
inline constexpr int finisher_warps = 8;
inline constexpr int layer_threads = 32 * (multiplier_warps + finisher_warps + slots);

struct alignas(16) Terms : pass::Terms {};

/// A tile's sums are (unit, half of a unit, row). The gaps avoid bank conflicts.
struct SumLayout {
  int rows;

  [[nodiscard]] constexpr int half_bytes() const { return rows * chunk_bytes + 64; }
  [[nodiscard]] constexpr int unit_bytes() const { return 2 * half_bytes() + 32; }
  [[nodiscard]] constexpr int offset_of(int unit_index, int half, int row) const {
    return unit_index * unit_bytes() + half * half_bytes() + row * chunk_bytes;
  }
};

struct Shared {
  alignas(128) std::byte ring[slots][slot_bytes];
  std::byte
      sums[SumLayout{shapes[0].blocks * block_rows}.offset_of(shapes[0].columns / unit, 0, 0)];
  Terms terms[max_layer_terms * shapes[0].columns];
  std::uint64_t slot_is_full[slots];
  std::uint64_t slot_is_empty[slots];
  std::uint64_t sums_are_full;
  std::uint64_t sums_are_empty;
};
static_assert(sizeof(Shared) <= shared_bytes);

/// Calls visit(tile, parity of its turn) for the block's tiles.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const Job& job, Visit visit) {
  int parity = 0;
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < job.tiles; index += gridDim.x, parity ^= 1) {
    visit(job.tile(static_cast<int>(index)), parity);
  }
}

}  // namespace atrous::cuda::wides
