#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "atrous/views.hpp"
#include "cpu/microkernels.hpp"
#include "plan/arithmetic.hpp"

// How work is cut up. Cuts depend on the shape alone, so results do not depend on the threads.
namespace atrous::cpu {

using std::int64_t;

inline constexpr int64_t line_floats = 16;

/// A stride for rows of `floats` and a spare vector. An odd number of cache lines spreads a column
/// over all of the cache's sets.
constexpr int64_t padded_stride(int64_t floats) {
  return (ceil_div(floats + max_lanes, line_floats) | 1) * line_floats;
}

struct Range {
  int64_t first = 0;
  int64_t size = 0;

  [[nodiscard]] constexpr int64_t end() const { return first + size; }
};

constexpr Range intersect(Range a, Range b) {
  const int64_t first = std::clamp(b.first, a.first, a.end());
  return {first, std::clamp(b.end(), first, a.end()) - first};
}

/// [0, total) in consecutive parts of one size, but for a shorter last one.
class Partition {
 public:
  /// As few and as even parts as `limit` allows. Their size is then rounded up to `multiple`.
  constexpr Partition(int64_t total, int64_t limit, int64_t multiple = 1) : total_(total) {
    if (total == 0) return;
    const int64_t parts = ceil_div(total, std::max<int64_t>(limit, 1));
    part_size_ = std::min(total, round_up(ceil_div(total, parts), multiple));
    count_ = ceil_div(total, part_size_);
  }

  [[nodiscard]] constexpr int64_t count() const { return count_; }
  [[nodiscard]] constexpr int64_t part_size() const { return part_size_; }
  constexpr Range operator[](int64_t index) const {
    return {index * part_size_, std::min(part_size_, total_ - index * part_size_)};
  }

 private:
  int64_t total_;
  int64_t part_size_ = 1;
  int64_t count_ = 0;
};

/// Some positions of one sample, or all positions of some samples.
struct Tile {
  Range samples;
  Range positions;

  [[nodiscard]] constexpr int64_t size() const { return samples.size * positions.size; }
  [[nodiscard]] constexpr PatchShape shape(DataType type) const {
    return {type, samples.size, positions.size};
  }

  template <class Void>
  [[nodiscard]] BasicPatch<Void> of(BasicSignal<Void> signal, DataType type,
                                    int64_t channel) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
    if (signal.data == nullptr) return {nullptr, 0};
    const int64_t offset =
        samples.first * signal.batch_stride + channel * signal.channel_stride + positions.first;
    return {static_cast<Byte*>(signal.data) + offset * size_of(type), signal.batch_stride};
  }
};

class Tiling {
 public:
  struct Limits {
    int64_t tile_size;
    int64_t shared_length;  ///< Samples no longer than this share a tile.
    int64_t position_multiple;
  };

  constexpr Tiling(int64_t batch, int64_t length, Limits limits)
      : samples_(batch, length <= limits.shared_length ? limits.tile_size / length : 1),
        positions_(length, limits.tile_size, limits.position_multiple) {}

  [[nodiscard]] constexpr int64_t count() const { return samples_.count() * positions_.count(); }
  [[nodiscard]] constexpr Tile largest() const {
    return {{0, samples_.part_size()}, {0, positions_.part_size()}};
  }
  constexpr Tile operator[](int64_t index) const {
    return {samples_[index / positions_.count()], positions_[index % positions_.count()]};
  }

 private:
  Partition samples_;
  Partition positions_;
};

/// For passes that handle each channel on its own.
constexpr Tiling elementwise_tiling(int64_t batch, int64_t length) {
  constexpr int64_t tile_size = 16384;
  return {batch, length, {tile_size, tile_size, max_lanes}};
}

}  // namespace atrous::cpu
