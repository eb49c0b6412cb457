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

}  // namespace atrous::cuda::ptx
