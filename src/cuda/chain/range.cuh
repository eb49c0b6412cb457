// fp16 rounds as tf32 does, but only over 2^29. So each step scales its operand by a power of two,
// and checks that the tile's values fit. If they do not, it finds the scale from the tile itself.
#pragma once

#include "cuda/chain/cells.cuh"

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
__device__ inline float reciprocal_of_power(float power) {
  return __int_as_float((2 * exponent_of_one << 23) - __float_as_int(power));
}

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

/// The largest and the least of the sums of 8 neighbouring magnitudes that a thread holds of a
/// channel, zeros aside. Sums stand in for maxima, which run at half the rate.
class Extremes {
 public:
  /// Takes the values in the order of their indices.
  __device__ __forceinline__ void add(float value, int index) {
    float& sum = sums_[half_of(index)];
    const int column = column_of(index) % group_columns;
    sum = column == 0 ? fabsf(value) : sum + fabsf(value);
    if (column != group_columns - 7) return;
    largest_ = max(largest_, __float_as_uint(sum));
    least_ = min(least_, __float_as_uint(sum) - 1);
  }

  /// Counts only each channel's largest sum. A thread has measured its two channels apart.
  __device__ static Extremes of_channels(const Extremes (&of_half)[2]) {
    Extremes both;
#pragma unroll
    for (const Extremes& half : of_half) {
      unsigned largest = max(half.largest_, __shfl_xor_sync(all_lanes, half.largest_, 1));
      largest = max(largest, __shfl_xor_sync(all_lanes, largest, 2));
      both.largest_ = max(both.largest_, largest);
      both.least_ = min(both.least_, largest - 1);
    }
    return both;
  }

  /// Of values that were measured times these factors for the two channels.
  [[nodiscard]] __device__ Extremes under(const float (& /*factors*/)[2]) const { return *this; }

  [[nodiscard]] __device__ bool are_zero() const { return largest_ == 0; }

  /// Whether twice each sum is a normal fp16 or zero.
  [[nodiscard]] __device__ bool fit_halves() const {
    return exponent_of(largest_) < exponent_of_one + half_binades &&
           exponent_of(least_) >= exponent_of_one - half_binades;
  }

  /// Of the whole block, which synchronises in here.
  __device__ void widen(int warp, Shared& shared) {
    largest_ = __reduce_max_sync(all_lanes, largest_);
    least_ = __reduce_min_sync(all_lanes, least_);
    if (lane_index() == 0) {
      shared.largest[warp] = largest_;
      shared.least[warp] = least_;
    }
    __syncthreads();
#pragma unroll
    for (int other = 0; other < warps; ++other) {
      largest_ = max(largest_, shared.largest[other]);
      least_ = min(least_, shared.least[other]);
    }
  }
  [[nodiscard]] __device__ HalfScale scale() const { return HalfScale(largest_); }
  /// Whether all are finite, and that scale makes each a normal fp16 or zero.
  [[nodiscard]] __device__ bool fit_when_scaled() const {
    return scale().is_valid() && exponent_of(least_) >= scale().exponent - 2 * half_binades;
  }

 private:
  friend class FadedExtremes;

  // Magnitudes are ordered as their bits, with NaN on top. Taking 1 from them moves zero there too.
  unsigned largest_ = 0;
  unsigned least_ = ~0U;
  float sums_[2]{};
};

/// GELU, SiLU and sigmoid take negative values far below fp16's range. Such a sum counts as what it
/// was before, or as its channel's largest if that is less.
class FadedExtremes {
 public:
  /// Takes note of the values ahead of the activation.
  __device__ __forceinline__ static FadedExtremes before(const Values& values, int group_count,
                                                         ThreadCells cells) {
    FadedExtremes measured;
    for_each_value(group_count, [&](int i) { measured.add(cells.is_input(i) ? values[i] : 0, i); });
    FadedExtremes blank;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      blank.least_before_[half] = __uint_as_float(measured.of_half_[half].least_ + 1);
    }
    return blank;
  }

  __device__ __forceinline__ void add(float value, int index) {
    of_half_[half_of(index)].add(value, index);
  }

  [[nodiscard]] __device__ Extremes under(const float (&factors)[2]) const {
    Extremes both;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Extremes& own = of_half_[half];
      const unsigned before = __float_as_uint(least_before_[half] * fabsf(factors[half]));
      both.largest_ = max(both.largest_, own.largest_);
      both.least_ = min(both.least_, max(own.least_, min(before, own.largest_ - 1)));
    }
    return both;
  }

 private:
  Extremes of_half_[2];
  float least_before_[2]{};
};

/// A step first tries a factor that suits values near 1, or one that an earlier step has found.
inline constexpr float first_guess = 8;

/// It leaves room for growth. A factor below 1 could turn values into zeros unnoticed.
__device__ inline float next_guess(HalfScale scale) { return fmaxf(scale.factor() / 64, 1); }

}  // namespace atrous::cuda::chains
