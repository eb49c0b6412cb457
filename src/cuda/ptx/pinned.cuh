#pragma once

#include <cstdint>

namespace atrous::cuda::ptx {

/// The value. The compiler moves nothing that follows from it out of a loop or a branch.
template <class Integer>
__device__ Integer pinned(Integer value) {
  if constexpr (sizeof(Integer) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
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
