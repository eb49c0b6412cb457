#pragma once

#include <bit>
#include <cstdint>

#include "atrous/views.hpp"

// Scalar access to arrays whose type is known only at run time.
namespace atrous::cpu {

inline float from_bf16(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

inline std::uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (value != value) return 0x7fc0;
  return static_cast<std::uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

inline float from_f16(std::uint16_t bits) {
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  const std::uint32_t magnitude = bits & 0x7fffU;
  std::uint32_t wide = (magnitude << 13) + (112U << 23);
  if (magnitude >= 0x7c00) wide |= 0x7f800000;
  if (magnitude < 0x400)
    wide = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return std::bit_cast<float>(sign | wide);
}

inline std::uint16_t to_f16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffff;
  std::uint32_t narrow = (magnitude - (112U << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  if (magnitude < (113U << 23)) {
    // Adding a half rounds to a multiple of 2^-24, which is the subnormals' spacing.
    narrow = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - (126U << 23);
  }
  if (magnitude >= (143U << 23)) narrow = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  return static_cast<std::uint16_t>(((bits >> 16) & 0x8000) | narrow);
}

inline float read(Array array, std::int64_t index) {
  if (array.type == DataType::f32) return static_cast<const float*>(array.data)[index];
  const std::uint16_t bits = static_cast<const std::uint16_t*>(array.data)[index];
  return array.type == DataType::f16 ? from_f16(bits) : from_bf16(bits);
}

inline float read_or(Array array, std::int64_t index, float absent) {
  return array.data == nullptr ? absent : read(array, index);
}

/// Does nothing if the array is absent.
inline void write(MutableArray array, std::int64_t index, double value) {
  if (array.data == nullptr) return;
  const auto single = static_cast<float>(value);
  if (array.type == DataType::f32) {
    static_cast<float*>(array.data)[index] = single;
  } else {
    static_cast<std::uint16_t*>(array.data)[index] =
        array.type == DataType::f16 ? to_f16(single) : to_bf16(single);
  }
}

}  // namespace atrous::cpu
