#pragma once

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

/// A dropout's mask of bytes. Its values are dealt out in turn to `streams` of random numbers, as
/// to the threads of PyTorch's kernel.
struct DrawMask {
  static constexpr int item_bytes = 8;

  int64_t items = 0;
  std::uint64_t seed = 0;
  std::uint64_t first_quad = 0;  ///< Of each stream.
  Divisor streams{};
  bool deals_pairs = false;         ///< A stream gives two quads in its turn, or else one.
  std::uint32_t first_dropped = 0;  ///< Lower random words keep their value.
  std::uint64_t* mask = nullptr;

  template <class Scalars>
  ATROUS_INLINE void run(int64_t item) const {
    mask[item] = quad_of(static_cast<int>(item), 0) | quad_of(static_cast<int>(item), 1) << 32;
  }

 private:
  [[nodiscard]] ATROUS_INLINE std::uint64_t quad_of(int item, int half) const {
    const auto [turn, stream] = streams.divide(deals_pairs ? item : 2 * item + half);
    const Quad words = philox(seed, first_quad + (deals_pairs ? 2 * turn + half : turn), stream);
    std::uint32_t bytes = 0;
    for (int i = 0; i < 4; ++i) bytes |= words.at[i] < first_dropped ? 1U << 8 * i : 0;
    return bytes;
  }
};

}  // namespace atrous::training
