// fp16 rounds as tf32 does, but only over 2^29. So each step scales its operand by a power of two
// that it finds from the tile itself, and checks that the tile's values fit.
#pragma once

#include "cuda/chain/shared.cuh"

namespace atrous::cuda::chains {

// Exponents here are biased, as in a float's bits.
inline constexpr int exponent_of_one = 127;
/// Magnitudes up to 2^60 leave the product of an operand's unit and a weight's unit finite.
inline constexpr int greatest_exponent = exponent_of_one + 60;
inline constexpr int least_exponent = exponent_of_one - 60;
inline constexpr int half_binades = 14;  ///< On each side of 1, in fp16's normal range.

__device__ inline int exponent_of(unsigned magnitude_bits) {
  return static_cast<int>(magnitude_bits >> 23);
}
__device__ inline float power_of_two(int exponent) { return __int_as_float(exponent << 23); }

/// Takes the largest magnitude to between 2^14 and 2^15.
struct HalfScale {
  int exponent;

  __device__ explicit HalfScale(unsigned largest_bits)
      : exponent(max(exponent_of(largest_bits), half_binades + 1)) {}

  [[nodiscard]] __device__ bool is_valid() const { return exponent < greatest_exponent; }
  [[nodiscard]] __device__ float factor() const {
    return power_of_two(2 * exponent_of_one + half_binades - exponent);
  }
  [[nodiscard]] __device__ float unit() const { return power_of_two(exponent - half_binades); }
};

struct OperandRange {
  HalfScale scale;
  /// All values are finite. Any 8 neighbours that a thread holds of a channel are zeros, or their
  /// magnitudes add up to a normal fp16.
  bool fits;
};

/// Zeroes the values outside `inputs`, and measures the others. The block synchronises in here.
/// `vetoes` makes the operand not fit.
__device__ __forceinline__ OperandRange pad_and_measure(Values& values, int group_count,
                                                        CellMask inputs, bool vetoes,
                                                        Shared& shared, int warp) {
  // Magnitudes are ordered as their bits, with NaN on top. Taking 1 from them moves zero there too.
  // Sums stand in for maxima, which run at half the rate.
  unsigned largest = vetoes ? ~0U : 0;
  unsigned least = ~0U;
  float sums[2]{};
  for_each_value(group_count, [&](int i) {
    values[i] = inputs.holds(i) ? values[i] : 0;
    float& sum = sums[half_of(i)];
    const int column = column_of(i) % group_columns;
    sum = column == 0 ? fabsf(values[i]) : sum + fabsf(values[i]);
    if (column != group_columns - 7) return;
    largest = max(largest, __float_as_uint(sum));
    least = min(least, __float_as_uint(sum) - 1);
  });
  largest = __reduce_max_sync(all_lanes, largest);
  least = __reduce_min_sync(all_lanes, least);
  if (lane_index() == 0) {
    shared.largest[warp] = largest;
    shared.least[warp] = least;
  }
  __syncthreads();
#pragma unroll
  for (int other = 0; other < warps; ++other) {
    largest = max(largest, shared.largest[other]);
    least = min(least, shared.least[other]);
  }
  const HalfScale scale(largest);
  return {scale, scale.is_valid() && exponent_of(least) >= scale.exponent - 2 * half_binades};
}

}  // namespace atrous::cuda::chains
