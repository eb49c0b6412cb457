#pragma once

#include "atrous/training.hpp"
#include "plan/arithmetic.hpp"
#include "training/jobs/segment.hpp"

namespace atrous::training {

struct Quad {
  std::uint32_t at[4];
};

/// Philox4x32-10 (Salmon et al. 2011), of a counter with these two halves.
ATROUS_INLINE Quad philox(std::uint64_t key, std::uint64_t low, std::uint64_t high) {
  const auto lower = [](std::uint64_t word) { return static_cast<std::uint32_t>(word); };
  const auto upper = [](std::uint64_t word) { return static_cast<std::uint32_t>(word >> 32); };
  Quad state{{lower(low), upper(low), lower(high), upper(high)}};
  for (std::uint32_t round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{state.at[0]} * 0xD2511F53U;
    const std::uint64_t second = std::uint64_t{state.at[2]} * 0xCD9E8D57U;
    state = {{upper(second) ^ state.at[1] ^ (lower(key) + round * 0x9E3779B9U), lower(second),
              upper(first) ^ state.at[3] ^ (upper(key) + round * 0xBB67AE85U), lower(first)}};
  }
  return state;
}

/// A MaskDraw's values, eight at a time.
struct MaskStreams {
  MaskStreams() = default;
  explicit MaskStreams(const MaskDraw& own) : draw(own), streams(own.streams) {}

  /// Of the values from `8 * octet` on.
  [[nodiscard]] ATROUS_INLINE int bits_of(int octet) const {
    int bits = 0;
    for (int half = 0; half < 2; ++half) {
      const auto [turn, stream] = streams.divide(draw.deals_eight ? octet : 2 * octet + half);
      const int counter = draw.deals_eight ? 2 * turn + half : turn;
      const Quad words = philox(draw.seed, draw.first_counter + counter, stream);
      for (int i = 0; i < 4; ++i)
        bits |= words.at[i] < draw.first_dropped ? 1 << (4 * half + i) : 0;
    }
    return bits;
  }

  /// The same from any value on.
  [[nodiscard]] ATROUS_INLINE int bits_from(int64_t value) const {
    const auto skipped = static_cast<int>(value % 8);
    int bits = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int more = skipped > 0 ? 1 : 0; more >= 0; --more) {
      bits = bits << 8 | bits_of(static_cast<int>(value / 8) + more);
    }
    return bits >> skipped & 255;
  }

  MaskDraw draw{};
  Divisor streams{};
};

/// Writes a mask's bytes. An item is eight of them.
struct DrawMask {
  int64_t items = 0;
  MaskStreams streams{};
  std::uint64_t* mask = nullptr;

  template <class Scalars>
  ATROUS_INLINE void run(int64_t item) const {
    const std::uint64_t bits = streams.bits_of(static_cast<int>(item));
    std::uint64_t bytes = 0;
    for (int i = 0; i < 8; ++i) bytes |= (bits >> i & 1) << 8 * i;
    mask[item] = bytes;
  }
};

}  // namespace atrous::training
