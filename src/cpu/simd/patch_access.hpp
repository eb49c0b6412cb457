#pragma once

#include "cpu/elements.hpp"
#include "cpu/microkernels.hpp"
#include "cpu/simd/vector.hpp"

// Reads and writes tensors of any type as vectors of floats, touching nothing past a row's end.
namespace atrous::cpu::ATROUS_ISA {

template <DataType type>
inline Floats from_half(HalfBits bits) {
  if constexpr (type == DataType::bf16) {
#if ATROUS_VECTOR_BYTES == 32
    // GCC would widen each half of the vector apart.
    return (Floats)((Bits)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
#else
    return (Floats)(__builtin_convertvector(bits, Bits) << 16);
#endif
  } else {
#if ATROUS_VECTOR_BYTES == 64
    return _mm512_maskz_cvtph_ps(0xffff, (__m256i)bits);
#elif ATROUS_VECTOR_BYTES == 32
    return _mm256_cvtph_ps((__m128i)bits);
#else
    return Floats{from_f16(bits[0]), from_f16(bits[1]), from_f16(bits[2]), from_f16(bits[3])};
#endif
  }
}

template <DataType type>
inline HalfBits to_half(Floats values) {
  if constexpr (type == DataType::bf16) {
    const auto bits = (Bits)values;
    const Bits rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    const Mask is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return __builtin_convertvector(is_nan ? Bits{} + 0x7fc0 : rounded, HalfBits);
  } else {
#if ATROUS_VECTOR_BYTES == 64
    return (HalfBits)_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
#elif ATROUS_VECTOR_BYTES == 32
    return (HalfBits)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#else
    return HalfBits{to_f16(values[0]), to_f16(values[1]), to_f16(values[2]), to_f16(values[3])};
#endif
  }
}

/// Copies fewer than `lanes` elements, in pieces whose sizes the compiler knows.
template <int64_t element_bytes, int64_t piece = lanes / 2>
inline void copy_few(void* target, const void* source, int64_t count) {
  if ((count & piece) != 0) {
    const int64_t done = (count & ~(2 * piece - 1)) * element_bytes;
    __builtin_memcpy(static_cast<char*>(target) + done, static_cast<const char*>(source) + done,
                     piece * element_bytes);
  }
  if constexpr (piece > 1) copy_few<element_bytes, piece / 2>(target, source, count);
}

template <class Vector>
inline Vector load_first(const void* source, int64_t count) {
#if ATROUS_VECTOR_BYTES == 64
  const auto mask = static_cast<__mmask16>((1U << count) - 1);
  if constexpr (sizeof(Vector) == sizeof(Floats)) {
    return _mm512_maskz_loadu_ps(mask, source);
  } else {
    return (Vector)_mm256_maskz_loadu_epi16(mask, source);
  }
#else
#if ATROUS_VECTOR_BYTES == 32
  if constexpr (sizeof(Vector) == sizeof(Floats)) {
    return _mm256_maskload_ps(static_cast<const float*>(source), (__m256i)first_lanes(count));
  }
#endif
  Vector vector{};
  copy_few<sizeof(Vector) / lanes>(&vector, source, count);
  return vector;
#endif
}

template <class Vector>
inline void store_first(void* target, Vector vector, int64_t count) {
#if ATROUS_VECTOR_BYTES == 64
  const auto mask = static_cast<__mmask16>((1U << count) - 1);
  if constexpr (sizeof(Vector) == sizeof(Floats)) {
    _mm512_mask_storeu_ps(target, mask, vector);
  } else {
    _mm256_mask_storeu_epi16(target, mask, (__m256i)vector);
  }
#else
  copy_few<sizeof(Vector) / lanes>(target, &vector, count);
#endif
}

/// One vector's place in the patches of a call. Only a row's last vector may be `partial`.
template <DataType type, bool partial>
struct Place {
  static constexpr int64_t element_bytes = type == DataType::f32 ? 4 : 2;

  int64_t row;
  int64_t position;
  int64_t count;

  [[nodiscard]] Floats read(Patch patch) const {
    const void* source = static_cast<const char*>(patch.data) + offset(patch.row_stride);
    if constexpr (type == DataType::f32) {
      return read_raw<Floats>(source);
    } else {
      return from_half<type>(read_raw<HalfBits>(source));
    }
  }

  void write(MutablePatch patch, Floats values) const {
    void* target = static_cast<char*>(patch.data) + offset(patch.row_stride);
    if constexpr (type == DataType::f32) {
      write_raw(target, values);
    } else {
      write_raw(target, to_half<type>(values));
    }
  }

  /// Replaces the lanes past the row's end.
  [[nodiscard]] Floats inside_or(Floats values, Floats outside) const {
    if constexpr (partial) return first_lanes(count) ? values : outside;
    return values;
  }

  [[nodiscard]] int64_t index(int64_t row_stride) const { return row * row_stride + position; }

 private:
  [[nodiscard]] int64_t offset(int64_t stride) const { return index(stride) * element_bytes; }

  template <class Vector>
  [[nodiscard]] Vector read_raw(const void* source) const {
    return partial ? load_first<Vector>(source, count) : load<Vector>(source);
  }

  template <class Vector>
  void write_raw(void* target, Vector vector) const {
    if constexpr (partial) {
      store_first(target, vector, count);
    } else {
      store(target, vector);
    }
  }
};

template <DataType type, class Body>
inline void for_each_place_of(PatchShape shape, const Body& body) {
  const int64_t whole = shape.length & -lanes;
  for (int64_t row = 0; row < shape.rows; ++row) {
    for (int64_t t = 0; t < whole; t += lanes) body(Place<type, false>{row, t, lanes});
    if (whole < shape.length) body(Place<type, true>{row, whole, shape.length - whole});
  }
}

template <class Body>
inline void for_each_place(PatchShape shape, const Body& body) {
  switch (shape.type) {
    case DataType::f32:
      return for_each_place_of<DataType::f32>(shape, body);
    case DataType::f16:
      return for_each_place_of<DataType::f16>(shape, body);
    case DataType::bf16:
      return for_each_place_of<DataType::bf16>(shape, body);
  }
}

}  // namespace atrous::cpu::ATROUS_ISA
