#pragma once

#include <cstdint>

namespace atrous::cuda::ptx {

/// The value. The compiler moves nothing that follows from it out of a loop or a branch.
template <class Integer>
  requires(sizeof(Integer) == 4)
__device__ Integer pinned(Integer value) {
  asm volatile("" : "+r"(value));
  return value;
}
__device__ inline std::int64_t pinned(std::int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

/// The same for a pointer into global memory, whose additions are not taken apart either.
template <class T>
__device__ T* pinned_global(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer) != 0);
  return pointer;
}

}  // namespace atrous::cuda::ptx
