// The copy engine brings the steps' packed weights in order, a few turns to a slot.
#pragma once

#include "cuda/chain/shared.cuh"
#include "cuda/ptx/predicated.cuh"

namespace atrous::cuda::chains {

/// All threads make the same calls.
class WeightRing {
 public:
  /// The block must synchronise before its first `await`.
  __device__ WeightRing(const Job& job, Shared& shared, int warp)
      : job_(job),
        is_filler_(warp == 0),
        slots_(address_of(shared.ring)),
        barriers_(address_of(shared.slot_is_full)) {
    if (threadIdx.x == 0) {
      for (int slot = 0; slot < max_slots; ++slot) ptx::barrier_init(barrier(slot), 1);
      ptx::fence_async_proxy();
    }
    __syncwarp();
  }

  /// Fills the oldest slot again. Every warp must have finished with it.
  __device__ void refill() {
    if (!is_filler_ || filled_ == job_.fill_count) return;
    const Fill fill = job_.fills[filled_++];
    const int start = fill.start * Fill::unit;
    ptx::arrive_and_copy(slots_ + oldest_ * job_.slot_bytes, job_.packed + start,
                         fill.size * Fill::unit, barrier(oldest_));
    if (++oldest_ == job_.slots) oldest_ = 0;
  }

  /// Waits for the next slot, and returns it.
  __device__ SharedAddress await() {
    ptx::barrier_wait(barrier(awaited_), parity_);
    const SharedAddress slot = slots_ + awaited_ * job_.slot_bytes;
    if (++awaited_ == job_.slots) {
      awaited_ = 0;
      parity_ ^= 1;
    }
    return slot;
  }

 private:
  [[nodiscard]] __device__ SharedAddress barrier(int slot) const { return barriers_ + 8 * slot; }

  const Job& job_;
  bool is_filler_;
  SharedAddress slots_;
  SharedAddress barriers_;
  int filled_ = 0;
  int oldest_ = 0;
  int awaited_ = 0;
  int parity_ = 0;
};

}  // namespace atrous::cuda::chains
