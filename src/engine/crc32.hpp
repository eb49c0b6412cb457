#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace atrous::engine {

/// The CRC-32 of zlib and PNG, continued from that of the bytes before.
inline std::uint32_t crc32(std::span<const std::byte> bytes, std::uint32_t before = 0) {
  constexpr std::size_t stride = 16;
  // Table n holds the remainder of each byte followed by n zeros.
  static const auto tables = [] {
    std::array<std::array<std::uint32_t, 256>, stride> made{};
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      std::uint32_t remainder = byte;
      for (auto& table : made) {
        for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ (remainder & 1) * 0xedb88320;
        table[byte] = remainder;
      }
    }
    return made;
  }();

  std::uint32_t crc = ~before;
  for (; bytes.size() >= stride; bytes = bytes.subspan(stride)) {
    std::uint32_t next = 0;
    for (std::size_t i = 0; i < stride; ++i) {
      const std::uint32_t carried = i < 4 ? crc >> 8 * i & 255 : 0;
      next ^= tables[stride - 1 - i][std::to_integer<std::uint32_t>(bytes[i]) ^ carried];
    }
    crc = next;
  }
  for (const std::byte byte : bytes) {
    crc = crc >> 8 ^ tables[0][std::to_integer<std::uint32_t>(byte) ^ (crc & 255)];
  }
  return ~crc;
}

}  // namespace atrous::engine
