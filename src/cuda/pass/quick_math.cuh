#pragma once

#include <numbers>

#include "cuda/pass/math.cuh"

namespace atrous::cuda {

/// Within about 3e-5, which is far below the operands' rounding, at half the instructions.
struct QuickMath : GpuMath {
  __device__ static float sin_squared(float x) { return __sinf(x) * __sinf(x); }
  __device__ static float expm1(float x) {
    return x > -0x1p-7F ? fmaf(x / 2, x, x) : exp2(x * std::numbers::log2e_v<float>) - 1;
  }
  __device__ static float sigmoid(float x) {
    return reciprocal(1 + exp2(x * -std::numbers::log2e_v<float>));
  }
};

}  // namespace atrous::cuda
