// ExactMath's functions to within a few roundings of a float, without branches or tables.
#pragma once

#include <numbers>

#include "host_device.hpp"

namespace atrous::pass {

/// `Machine` gives `Values`, broadcast, multiply_add, if_negative, abs, reciprocal, exp and exp2.
/// The polynomials are minimax fits.
template <class Machine>
struct FloatMath : Machine {
  using Real = float;
  using Values = typename Machine::Values;

  ATROUS_INLINE static Values expm1(Values x) {
    const Values power = Machine::exp2(x * std::numbers::log2e_v<float>);
    const Values small = small_expm1(x);
    return x > -small_exponent ? small : power - 1;
  }

  ATROUS_INLINE static Values tanh(Values x) {
    const Values square = x * x;
    const Values cubic =
        polynomial(square, -0.333325982F, 0.133131146F, -0.0522116609F, 0.015612389F);
    const Values rise = Machine::exp2(x * (2 * std::numbers::log2e_v<float>));
    return Machine::if_negative(square - 0.36F, Machine::multiply_add(cubic * square, x, x),
                                1 - 2 * Machine::reciprocal(rise + 1));
  }

  ATROUS_INLINE static Values sigmoid(Values x) {
    return Machine::reciprocal(1 + Machine::exp(-x));
  }

  /// The tail's logarithm is fitted to an absolute error of 2e-8 in the tail, and keeps falling.
  ATROUS_INLINE static Values normal_cdf(Values x) {
    const Values tail = Machine::exp2(
        polynomial(Machine::abs(x), -1.F, -1.151106F, -0.459198266F, -0.0525336564F, 0.00712691993F,
                   -0.000191741885F, -0.000161279226F, 3.37349702e-05F, -2.33472815e-06F));
    return x < 0 ? tail : 1 - tail;
  }

  ATROUS_INLINE static Values sin_squared(Values x) {
    const Values square = bounded_square(modulo_pi(x));
    return square * polynomial(square, 1.F, -0.333333075F, 0.0444430597F, -0.00317220809F,
                               0.00013924572F, -3.61256866e-06F);
  }

  ATROUS_INLINE static Values sin_of_twice(Values x) {
    const Values angle = modulo_pi(x);
    const Values sine =
        angle * polynomial(bounded_square(angle), 2.F, -1.33333325F, 0.266666174F, -0.0253956933F,
                           0.00140968082F, -5.05876997e-05F, 1.10739154e-06F);
    return Machine::abs(angle) > 2 ? Values{} : sine;
  }

  /// For |x| up to `small_exponent`.
  ATROUS_INLINE static Values small_expm1(Values x) {
    const Values quadratic =
        polynomial(x, 0.49999997F, 0.16666539F, 0.0416672193F, 0.00836717803F, 0.00138824095F);
    return Machine::multiply_add(quadratic, x * x, x);
  }

  /// x * factor, rounded to a whole number if that is below 2^22.
  ATROUS_INLINE static Values round_product(Values x, float factor) {
    constexpr float shifter = 0x1.8p23F;
    return Machine::multiply_add(x, Machine::broadcast(factor), Machine::broadcast(shifter)) -
           shifter;
  }

  /// From the constant term up.
  template <class... Higher>
  ATROUS_INLINE static Values polynomial(Values x, float lowest, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) {
      return Machine::broadcast(lowest);
    } else {
      return Machine::multiply_add(polynomial(x, higher...), x, Machine::broadcast(lowest));
    }
  }

 private:
  static constexpr float small_exponent = 0.35F;

  /// Within x's own rounding error, with or without a fused multiply-add.
  ATROUS_INLINE static Values modulo_pi(Values x) {
    constexpr float high = 3.140625F;
    constexpr auto low = static_cast<float>(std::numbers::pi - high);
    const Values turns = round_product(x, std::numbers::inv_pi_v<float>);
    const Values rough = Machine::multiply_add(turns, Machine::broadcast(-high), x);
    return Machine::multiply_add(turns, Machine::broadcast(-low), rough);
  }

  /// Keeps the polynomials in their range where x is so large that it no longer tells an angle.
  ATROUS_INLINE static Values bounded_square(Values angle) {
    const Values square = angle * angle;
    return square > 2.5F ? Machine::broadcast(2.5F) : square;
  }
};

}  // namespace atrous::pass
