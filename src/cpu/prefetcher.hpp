#pragma once

#include <array>
#include <cstddef>

#include "cpu/tiling.hpp"

namespace atrous::cpu {

/// A range of channels, `count` times, and `channels` further on each time.
struct Repeats {
  int64_t count = 1;
  int64_t channels = 0;
};

/// Brings tiles of tensors into L2 a few lines at a time, between multiplications. A tile's rows
/// are too short and too many for the hardware's own prefetcher.
class Prefetcher {
 public:
  /// Ignores an absent signal, and a tile of several samples.
  void add(Signal signal, DataType type, Tile tile, Range channels, Repeats repeats = {}) {
    if (signal.data == nullptr || tile.samples.size != 1 || tile.positions.size == 0) return;
    const int64_t row_bytes = tile.positions.size * size_of(type);
    regions_.at(region_count_++) = {
        static_cast<const std::byte*>(tile.of(signal, type, channels.first).data),
        signal.channel_stride * size_of(type), row_bytes, channels.size, repeats};
    lines_ += repeats.count * channels.size * ceil_div(row_bytes, line_bytes);
  }

  /// Sets the pace, so that all is fetched after this many calls of `advance`.
  void spread_over(int64_t calls) {
    lines_per_call_ = ceil_div(lines_, std::max<int64_t>(calls, 1));
  }

  void advance() {
    for (int64_t left = lines_per_call_; left > 0; --left, byte_ += line_bytes) {
      if (byte_ >= row_bytes_ && !start_row()) return;
      __builtin_prefetch(row_ + byte_, 0, 2);
    }
  }

 private:
  static constexpr int64_t line_bytes = line_floats * sizeof(float);

  struct Region {
    const std::byte* data;
    int64_t row_stride;
    int64_t row_bytes;
    int64_t rows;
    Repeats repeats;
  };

  bool start_row() {
    if (region_ == region_count_) return false;
    const Region& region = regions_[region_];
    row_ = region.data + (repeat_ * region.repeats.channels + next_row_) * region.row_stride;
    row_bytes_ = region.row_bytes;
    byte_ = 0;
    __builtin_prefetch(row_ + row_bytes_ - 1, 0, 2);  // An unaligned row has one line more.
    if (++next_row_ == region.rows) {
      next_row_ = 0;
      ++repeat_;
    }
    if (repeat_ == region.repeats.count) {
      repeat_ = 0;
      ++region_;
    }
    return true;
  }

  std::array<Region, 4> regions_{};
  int region_count_ = 0;
  int64_t lines_ = 0;
  int64_t lines_per_call_ = 0;

  int region_ = 0;
  int64_t repeat_ = 0;
  int64_t next_row_ = 0;
  const std::byte* row_ = nullptr;
  int64_t row_bytes_ = 0;
  int64_t byte_ = 0;
};

}  // namespace atrous::cpu
