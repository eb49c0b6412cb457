#pragma once

#include "cuda/core/element.cuh"
#include "cuda/ptx/memory.cuh"

namespace atrous::cuda {

/// One element's bits, or zero. No branch parts it from the loads around it.
template <class T>
__device__ std::uint32_t load_if(bool condition, const T* from) {
  std::uint32_t bits = 0;
  ptx::load_global_if<sizeof(T)>(condition, reinterpret_cast<std::uintptr_t>(from), bits);
  return bits;
}

__device__ inline float leaky_relu(Activation activation, float x) {
  const float negative = activation.slope == 0 ? 0 : x * activation.slope;
  return x < 0 ? negative : x;
}

}  // namespace atrous::cuda
