#pragma once

#include <numbers>

#include "cuda/ptx/approximate.cuh"
#include "cuda/ptx/pinned.cuh"
#include "pass_float_math.hpp"

namespace atrous::cuda {

struct GpuMachine {
  using Values = float;

  __device__ static float broadcast(float x) { return x; }
  __device__ static float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
  __device__ static float abs(float x) { return fabsf(x); }
  __device__ static float reciprocal(float x) { return ptx::reciprocal(x); }
  __device__ static float exp2(float x) { return ptx::exp2(x); }

  /// From a condition, ptxas would make predicated writes, and keep their registers busy
  /// throughout.
  __device__ static float if_negative(float test, float a, float b) {
    const int mask = ptx::pinned(__float_as_int(test) >> 31);
    return __int_as_float((__float_as_int(a) & mask) | (__float_as_int(b) & ~mask));
  }

  /// Makes up for the exponent's rounding, whose error would grow with x.
  __device__ static float exp(float x) {
    constexpr float high = std::numbers::ln2_v<float>;
    constexpr auto low = static_cast<float>(std::numbers::ln2 - high);
    const float exponent = x * std::numbers::log2e_v<float>;
    const float factor = 1 + fmaf(exponent, -low, fmaf(exponent, -high, x));
    return exp2(exponent) * fmaxf(factor, 0.5F);  // The factor of an infinity is NaN.
  }
};

using GpuMath = pass::FloatMath<GpuMachine>;

/// For 16-bit results, whose rounding hides the hardware sine's absolute error.
struct CoarseGpuMath : GpuMath {
  __device__ static float sin_squared(float x) { return __sinf(x) * __sinf(x); }
};

}  // namespace atrous::cuda
