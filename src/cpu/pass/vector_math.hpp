#pragma once

#include <numbers>

#include "cpu/simd/vector.hpp"
#include "pass_float_math.hpp"

namespace atrous::cpu::ATROUS_ISA {
// Templates that other files share get internal linkage from this one's types.
namespace {

struct VectorMachine {
  using Values = Floats;

  static Floats broadcast(float value) { return ATROUS_ISA::broadcast(value); }
  static Floats multiply_add(Floats a, Floats b, Floats c) {
    return ATROUS_ISA::multiply_add(a, b, c);
  }
  static Floats abs(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }
  static Floats reciprocal(Floats x) { return 1 / x; }
  static Floats exp(Floats x);
  static Floats exp2(Floats x);
};

using VectorMath = pass::FloatMath<VectorMachine>;

/// Keeps NaN.
inline Floats clamp(Floats x, float low, float high) {
  const Floats raised = x < low ? broadcast(low) : x;
  return raised > high ? broadcast(high) : raised;
}

/// exp(small) * 2^whole. Below the normal range it is 0, as subnormals are slow.
inline Floats scaled_exp(Floats small, Floats whole) {
  // Two factors, since 2^128 is not a float.
  const auto exponent = (Bits)(whole + 0x1.8p23F) + 126;
  const Floats result = (2 + 2 * VectorMath::small_expm1(small)) * (Floats)(exponent << 23);
  return whole < -125 ? Floats{} : result;
}

[[gnu::always_inline]] inline Floats VectorMachine::exp(Floats x) {
  constexpr float high = 0.693359375F;
  constexpr auto low = static_cast<float>(std::numbers::ln2 - high);
  x = clamp(x, -87.5F, 89.3F);
  const Floats whole = VectorMath::round_product(x, std::numbers::log2e_v<float>);
  const Floats rough = multiply_add(whole, broadcast(-high), x);
  return scaled_exp(multiply_add(whole, broadcast(-low), rough), whole);
}

[[gnu::always_inline]] inline Floats VectorMachine::exp2(Floats x) {
  x = clamp(x, -126, 129);
  const Floats whole = VectorMath::round_product(x, 1);
  return scaled_exp((x - whole) * std::numbers::ln2_v<float>, whole);
}

}  // namespace
}  // namespace atrous::cpu::ATROUS_ISA
