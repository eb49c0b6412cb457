// How fp32 operands are brought into fp16's range. All scales are powers of two, so a value that
// lands in its normal range is rounded exactly as for tf32. docs/precision.md bounds the rest.
#pragma once

#include "cuda/core/element.cuh"

namespace atrous::cuda {

/// |gamma| + |beta| is scaled to at least 2^5, which leaves room for 1000 times as much.
inline constexpr int compact_input_exponent = 5;
/// Each output channel's largest weight is scaled to at least 2^14.
inline constexpr int compact_weight_exponent = 14;
/// Against a value of this size, fp16's finest step is 16 times less than tf32's.
inline constexpr float least_compact_peak = 0x1p-10F;

/// Channels are scaled before the activation, so it must commute with that. A tiny slope would take
/// negative values out of the range that is checked.
constexpr bool suits_compact_operands(Activation activation) {
  return activation.kind == Activation::Kind::leaky_relu &&
         (activation.slope == 0 || activation.slope >= 0x1p-8F);
}

__device__ inline float power_of_two(int exponent) {
  return __int_as_float((exponent + 127) << 23);
}

/// Of a value that is not negative.
__device__ inline int clamped_exponent(float value, int most) {
  return max(-most, min(most, (__float_as_int(value) >> 23 & 0xff) - 127));
}

/// An input channel is divided by two to this power, and its weights are multiplied by it.
__device__ inline int input_unit_exponent(float gamma, float beta) {
  return clamped_exponent(fabsf(gamma) + fabsf(beta), 40) - compact_input_exponent;
}

/// An output channel's weights are divided by two to this power, and its sums are multiplied by it.
__device__ inline int output_unit_exponent(float largest_weight) {
  return clamped_exponent(largest_weight, 100) - compact_weight_exponent;
}

}  // namespace atrous::cuda
