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
  static Floats if_negative(Floats test, Floats a, Floats b) { return test < 0 ? a : b; }
  static Floats abs(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }
  static Floats reciprocal(Floats x) { return 1 / x; }
  static Floats exp(Floats x);
  static Floats exp2(Floats x);
};

using VectorMath = pass::FloatMath<VectorMachine>;

/// Keeps NaN.
inline Floats clamp(Floats x, float low, float high) {
#if ATROUS_VECTOR_BYTES == 64
  return _mm512_maskz_min_ps(0xffff, broadcast(high),
                             _mm512_maskz_max_ps(0xffff, broadcast(low), x));
#elif ATROUS_VECTOR_BYTES == 32
  return _mm256_min_ps(broadcast(high), _mm256_max_ps(broadcast(low), x));
#else
  const Floats raised = x < low ? broadcast(low) : x;
  return raised > high ? broadcast(high) : raised;
#endif
}

/// 2^(whole - 1), as 2^128 is no float. It is 0 for -126, since subnormals are slow, and infinite
/// for 129.
inline Floats half_power(Floats whole) { return (Floats)(((Bits)(whole + 0x1.8p23F) + 126) << 23); }

[[gnu::always_inline]] inline Floats VectorMachine::exp(Floats x) {
  constexpr float high = 0.693359375F;
  constexpr auto low = static_cast<float>(std::numbers::ln2 - high);
  x = clamp(x, -87.5F, 89.3F);
  const Floats whole = VectorMath::round_product(x, std::numbers::log2e_v<float>);
  const Floats rough = multiply_add(whole, broadcast(-high), x);
  const Floats small = VectorMath::small_expm1(multiply_add(whole, broadcast(-low), rough));
  return multiply_add(small, broadcast(2), broadcast(2)) * half_power(whole);
}

[[gnu::always_inline]] inline Floats VectorMachine::exp2(Floats x) {
  x = clamp(x, -126, 129);
  const Floats whole = x + 0x1.8p23F - 0x1.8p23F;
  const Floats twice = VectorMath::polynomial(x - whole, 2.F, 1.38629401F, 0.480444849F,
                                              0.111014672F, 0.0193430409F, 0.00265294989F);
  return twice * half_power(whole);
}

}  // namespace
}  // namespace atrous::cpu::ATROUS_ISA
