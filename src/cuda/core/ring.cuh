// The ring of shared-memory slots between a block's producer and consumer warps.
#pragma once

#include "cuda/core/element.cuh"

namespace atrous::cuda {

inline constexpr int ring_threads = 32 * (plan::consumer_warps + plan::producer_warps);

/// A warp's place in the ring. Shared memory holds the barriers, the slots, then anything else.
class Ring {
  static_assert(8 * (2 * plan::max_slots + 1) <= plan::barrier_bytes);
  static_assert(plan::barrier_bytes % plan::line_bytes == 0, "raw data keeps its cache lines");

 public:
  __device__ Ring(int slots, int slot_bytes) : slots_(slots), slot_bytes_(slot_bytes) {
    extern __shared__ __align__(128) std::byte shared[];
    base_ = address_of(shared);
  }

  /// Called by the whole block.
  __device__ void initialize(int producers_per_slot,
                             int consumers_per_slot = plan::consumer_warps) const {
    if (const int slot = static_cast<int>(threadIdx.x); slot < slots_) {
      ptx::barrier_init(full_barrier(slot), producers_per_slot);
      ptx::barrier_init(empty_barrier(slot), consumers_per_slot);
      if (slot == 0) ptx::barrier_init(prepared_barrier(), plan::consumer_warps);
      ptx::fence_async_proxy();
    }
    ptx::sync_threads(block_barrier, ring_threads);
  }

  /// Called by the whole block when done. Returns whether all succeeded, and if not, makes way for
  /// another ring.
  __device__ bool conclude(bool has_succeeded) const {
    ptx::fence_async_proxy();
    if (ptx::sync_and_agree(block_barrier, ring_threads, has_succeeded)) return true;
    if (const int slot = static_cast<int>(threadIdx.x); slot < slots_) {
      ptx::barrier_retire(full_barrier(slot));
      ptx::barrier_retire(empty_barrier(slot));
      if (slot == 0) ptx::barrier_retire(prepared_barrier());
    }
    return false;
  }

  /// By at most a whole ring.
  __device__ void advance(int count = 1) {
    slot_ += count;
    if (slot_ >= slots_) {
      slot_ -= slots_;
      parity_ ^= 1;
    }
  }

  /// By any count, which takes a loop.
  __device__ void skip(int count) {
#pragma unroll 1
    for (slot_ += count; slot_ >= slots_; slot_ -= slots_) parity_ ^= 1;
  }

  __device__ int slot() const { return slot_; }
  __device__ SharedAddress data() const { return data(slot_); }
  __device__ SharedAddress end() const { return data(slots_); }
  __device__ SharedAddress full_barrier() const { return full_barrier(slot_); }

  __device__ void await_empty() const { ptx::barrier_wait(empty_barrier(slot_), parity_ ^ 1); }
  __device__ void await_full() const { ptx::barrier_wait(full_barrier(), parity_); }

  __device__ void mark_full() const {
    ptx::fence_async_proxy();
    ptx::barrier_arrive(full_barrier());
  }
  __device__ void mark_empty() const { ptx::barrier_arrive(empty_barrier(slot_)); }

  /// For what the consumers work out once, for the producers.
  __device__ void mark_prepared() const { ptx::barrier_arrive(prepared_barrier()); }
  __device__ void await_prepared() const { ptx::barrier_wait(prepared_barrier(), 0); }

  template <class T>
  __device__ static T* pointer(SharedAddress address) {
    return static_cast<T*>(__cvta_shared_to_generic(address));
  }

 private:
  __device__ SharedAddress prepared_barrier() const { return full_barrier(2 * plan::max_slots); }
  __device__ SharedAddress full_barrier(int slot) const { return base_ + 8 * slot; }
  __device__ SharedAddress empty_barrier(int slot) const {
    return full_barrier(plan::max_slots + slot);
  }
  __device__ SharedAddress data(int slot) const {
    return base_ + plan::barrier_bytes + slot * slot_bytes_;
  }

  SharedAddress base_;
  int slots_;
  int slot_bytes_;
  int slot_ = 0;
  int parity_ = 0;
};

}  // namespace atrous::cuda
