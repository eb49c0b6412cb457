#pragma once

// The including file defines ATROUS_ISA, a namespace of its own, and ATROUS_VECTOR_BYTES.

#include <cstdint>
#include <utility>

#if ATROUS_VECTOR_BYTES > 16
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace atrous::cpu::ATROUS_ISA {

using std::int64_t;

inline constexpr int64_t lanes = ATROUS_VECTOR_BYTES / 4;
using Floats = float __attribute__((vector_size(ATROUS_VECTOR_BYTES)));
using Mask = std::int32_t __attribute__((vector_size(ATROUS_VECTOR_BYTES)));
using Bits = std::uint32_t __attribute__((vector_size(ATROUS_VECTOR_BYTES)));
using HalfBits = std::uint16_t __attribute__((vector_size(ATROUS_VECTOR_BYTES / 2)));
using Doubles = double __attribute__((vector_size(ATROUS_VECTOR_BYTES)));
using EachLane = std::make_integer_sequence<int, lanes>;

template <class Vector = Floats>
inline Vector load(const void* source) {
  Vector vector;
  __builtin_memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
inline void store(void* target, Vector vector) {
  __builtin_memcpy(target, &vector, sizeof vector);
}

/// Keeps the compiler from loading a vector anew for each instruction that uses it.
inline Floats in_register(Floats vector) {
#if ATROUS_VECTOR_BYTES > 16
  asm("" : "+v"(vector));
#endif
  return vector;
}

/// Into L2. The address need not be that of an object.
inline void prefetch(const void* base, int64_t bytes) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(base) + bytes;
  __builtin_prefetch(__builtin_bit_cast(const void*, address), 0, 2);
}

inline Floats magnitude(Floats values) { return (Floats)((Bits)values & 0x7fffffff); }

inline Floats broadcast(float value) { return value - Floats{}; }

/// Spelled out, with contraction off, so that forward and backward round the norm alike.
inline Floats multiply_add(Floats a, Floats b, Floats c) {
#if ATROUS_VECTOR_BYTES == 64
  return _mm512_fmadd_ps(a, b, c);
#elif ATROUS_VECTOR_BYTES == 32
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

template <int... lane>
inline Mask lane_numbers(std::integer_sequence<int, lane...> /*lanes*/) {
  return Mask{lane...};
}

inline Mask first_lanes(int64_t count) {
  return lane_numbers(EachLane{}) < static_cast<std::int32_t>(count);
}

/// Picks lanes from a and then b, numbered together.
template <int... lane>
inline Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, lane...);
#else
  return __builtin_shuffle(a, b, Mask{lane...});
#endif
}

/// Exchanges a's odd groups of `width` lanes with b's even ones.
template <int width, int... lane>
inline void exchange(Floats& a, Floats& b, std::integer_sequence<int, lane...> /*lanes*/) {
  const Floats even = shuffle<((lane & width) != 0 ? lanes + lane - width : lane)...>(a, b);
  b = shuffle<((lane & width) != 0 ? lanes + lane : lane + width)...>(a, b);
  a = even;
}

template <int width = lanes / 2>
inline void transpose_square(Floats (&rows)[lanes]) {
#pragma GCC unroll 16
  for (int row = 0; row < lanes; ++row) {
    if ((row & width) == 0) exchange<width>(rows[row], rows[row + width], EachLane{});
  }
  if constexpr (width > 1) transpose_square<width / 2>(rows);
}

/// Runs of `width` lanes: the sum of a's first two, of b's first two, of a's next two, and so on.
template <int width>
inline Floats fold(Floats a, Floats b) {
  exchange<width>(a, b, EachLane{});
  return a + b;
}

/// Each lane of the result is the sum of all that are a multiple of `width` away.
template <int width>
inline Floats fold_from(Floats values) {
  if constexpr (width < lanes) return fold_from<2 * width>(fold<width>(values, values));
  return values;
}

struct WidenedFloats {
  Doubles low;
  Doubles high;
};

inline WidenedFloats widen(Floats values) {
#if ATROUS_VECTOR_BYTES == 64
  // The unmasked conversion trips GCC 12's -Wmaybe-uninitialized.
  return {_mm512_maskz_cvtps_pd(0xff, _mm512_extractf32x8_ps(values, 0)),
          _mm512_maskz_cvtps_pd(0xff, _mm512_extractf32x8_ps(values, 1))};
#elif ATROUS_VECTOR_BYTES == 32
  return {_mm256_cvtps_pd(_mm256_castps256_ps128(values)),
          _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1))};
#else
  return {Doubles{values[0], values[1]}, Doubles{values[2], values[3]}};
#endif
}

inline double add_lanes(Doubles values) {
  double sum = 0;
  for (int lane = 0; lane < lanes / 2; ++lane) sum += values[lane];
  return sum;
}

inline double add_lanes(Floats values) {
  const WidenedFloats wide = widen(values);
  return add_lanes(wide.low + wide.high);
}

}  // namespace atrous::cpu::ATROUS_ISA
