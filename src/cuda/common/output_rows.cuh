// Where a warp's results go, and how those rows meet 16-byte boundaries.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/common/element.cuh"

namespace atrous::cuda {

/// The part of the output that one warp holds.
struct Patch {
  int sample;
  int first_channel;
  int channels;  // Those inside the tensor, likewise `length`.
  std::int64_t position;
  int length;
  int stretch;  // Counts the stretches of positions that a channel is cut into.
};

/// The usual cases have short code of their own, as skipping over the rest misses the instruction
/// cache on every tile.
enum class Route : std::uint8_t { aligned, ragged, general };

/// How the rows of a Finisher's tensors meet 16-byte boundaries.
struct Alignment {
  bool is_ragged;    // Some row of the output starts or ends off a boundary.
  bool pairs_align;  // Every row starts on an even element.
  bool sides_match;  // Each side's rows start as the output's do.
  Route route;

  template <class T, class Finisher>
  static Alignment of(const Finisher& finisher, std::int64_t length) {
    const auto bits = [](const auto& signal) {
      const auto first = reinterpret_cast<std::intptr_t>(signal.data) / element_bytes<T>;
      return std::array{first % chunk_elements<T>, signal.batch_stride % chunk_elements<T>,
                        signal.channel_stride % chunk_elements<T>};
    };
    const auto output = bits(finisher.output);
    const std::int64_t any = output[0] | output[1] | output[2];
    const bool is_ragged = any != 0 || length % chunk_elements<T> != 0;
    const bool sides_match = std::ranges::all_of(finisher.sides, [&](const Signal& side) {
      return side.data == nullptr || bits(side) == output;
    });
    const Route usual = is_ragged ? Route::ragged : Route::aligned;
    return {is_ragged, any % 2 == 0, sides_match,
            sides_match && finisher.is_usual() ? usual : Route::general};
  }
};

/// A lane's share of `length` elements from `start`: every eighth whole chunk, and one element of
/// each ragged end. A side with another alignment goes by the output's `shift`.
template <class T>
class RowShare {
 public:
  __device__ RowShare(int shift, int length, int lane)
      : shift_(shift), length_(length), lane_(lane) {}

  /// Byte offsets from the row's first element.
  __device__ int first_chunk() const {
    return lane_ * plan::chunk_bytes - shift_ * element_bytes<T>;
  }
  __device__ int edge(int i) const {
    return (i == 0 ? lane_ : length_ - 1 - lane_) * element_bytes<T>;
  }

  __device__ bool has_chunk(int i) const {
    const int room = length_ * element_bytes<T> - first_chunk();
    return (i > 0 || first_chunk() >= 0) && room >= (8 * i + 1) * plan::chunk_bytes;
  }
  __device__ bool has_edge(int i) const {
    constexpr int mask = chunk_elements<T> - 1;
    const int head = -shift_ & mask;
    return lane_ < (i == 0 ? min(head, length_) : min((shift_ + length_) & mask, length_ - head));
  }

 private:
  int shift_;
  int length_;
  int lane_;
};

}  // namespace atrous::cuda
