// Barriers, fences and the ordering of kernels. Shared memory goes by 32-bit address throughout.
// CUDA 12.4's cuda::ptx has only mbarrier's arrivals and waits, and its wait changes the kernels'
// machine code.
#pragma once

#include <cstdint>

namespace atrous::cuda::ptx {

using SharedAddress = std::uint32_t;

__device__ inline SharedAddress address_of(const void* shared) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(shared));
}

__device__ inline void barrier_init(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void barrier_retire(SharedAddress barrier) {
  asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

/// One arrival for the whole warp, after all its lanes' accesses.
__device__ inline void barrier_arrive(SharedAddress barrier) {
  __syncwarp();
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .pred one; elect.sync _|one, 0xffffffff; @one mbarrier.arrive.shared.b64 _, [%0];}" ::
          "r"(barrier)
      : "memory");
#else
  if (threadIdx.x % 32 != 0) return;
  asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(barrier)
               : "memory");
#endif
}

/// Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended.
__device__ inline void barrier_wait(SharedAddress barrier, int parity) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1, 0x989680;"
      "@!done bra AGAIN;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
#else
  asm volatile(
      "{.reg .pred done; AGAIN: mbarrier.test_wait.parity.shared.b64 done, [%0], %1;"
      "@!done nanosleep.u32 32; @!done bra AGAIN;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
#endif
}

/// A numbered barrier for some of a block's warps.
__device__ inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
/// Returns whether the condition holds in all threads.
__device__ inline bool sync_and_agree(int barrier, int threads, bool condition) {
  int all;
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %3, 0; bar.red.and.pred p, %1, %2, p; selp.b32 %0, 1, 0, p;}"
      : "=r"(all)
      : "r"(barrier), "r"(threads), "r"(int{condition})
      : "memory");
  return all != 0;
}
__device__ inline void arrive_threads_if(bool condition, int barrier, int threads) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p bar.arrive %0, %1;}" ::"r"(barrier),
               "r"(threads), "r"(int{condition})
               : "memory");
}

/// Orders this thread's shared-memory writes before wgmma's and the copy engine's accesses.
__device__ inline void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/// On Hopper a kernel may start before its predecessor ends. This waits for that end.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace atrous::cuda::ptx
