// Where a warp's results go, and how those rows meet 16-byte boundaries.
#pragma once

#include <algorithm>

#include "cuda/core/element.cuh"

namespace atrous::cuda {

/// The part of the output that one warp holds.
struct Patch {
  int sample;
  int first_channel;
  int rows;     // Inside the tensor.
  int stretch;  // Counts the workers' stretches of positions along a row.
  int reach;    // Positions inside the tensor, with any that the next patch has too. 0 if idle.
};

/// The code that an epilogue has. The first two are much shorter, and need a Finisher that
/// `is_plain` and sides that match. Length counts: a consumer warp runs an instruction only about
/// every 4.5 cycles.
enum class Route : std::uint8_t { aligned, ragged, general };

/// How the rows of a Finisher's tensors meet 16-byte boundaries.
struct Alignment {
  bool is_ragged;    // Some row of the output starts or ends off a boundary.
  bool sides_match;  // Each side's rows start as the output's do.
  bool can_stash;    // The last side is there too, and whole words of it hold its ragged ends.
  bool is_plain;     // The sides match, and the Finisher is plain.

  template <class T, class Finisher>
  static Alignment of(const Finisher& finisher, std::int64_t length) {
    const Signal output = finisher.output;
    const bool is_ragged = !are_aligned_alike<T>(output, {}) || length % chunk_elements<T> != 0;
    const bool sides_match = std::ranges::all_of(finisher.sides, [&](const Signal& side) {
      return side.data == nullptr || are_aligned_alike<T>(side, output);
    });
    const bool is_present = finisher.sides[Finisher::side_count - 1].data != nullptr;
    return {is_ragged, sides_match, is_present && sides_match && (sizeof(T) == 4 || !is_ragged),
            sides_match && finisher.is_plain()};
  }
};

/// The bytes from a row of each tensor to the next slice's.
template <class Finisher>
struct SlicePitches {
  std::int64_t output;
  std::int64_t sides[Finisher::side_count];

  SlicePitches(const Finisher& finisher, int channel_step, int element_size) {
    const int factor = 4 * channel_step * element_size;
    output = finisher.output.channel_stride * factor;
    for (int s = 0; s < Finisher::side_count; ++s)
      sides[s] = finisher.sides[s].channel_stride * factor;
  }
};

/// One of eight lanes' share of a row: every eighth whole chunk, and one element of each ragged
/// end.
template <class T>
class RowShare {
 public:
  /// Both ends of an fp32 row fit in one element to a lane.
  static constexpr int edges = sizeof(T) == 4 ? 1 : 2;

  /// `head` bytes precede the first whole chunk.
  __device__ RowShare(unsigned head, int bytes, bool has_head, unsigned lane)
      : first_chunk_(head + lane * plan::chunk_bytes),
        left_(bytes - static_cast<int>(first_chunk_)) {
    const int body = bytes - static_cast<int>(head);
    const int into = static_cast<int>(lane * sizeof(T) % plan::chunk_bytes);
#pragma unroll
    for (int i = 0; i < edges; ++i) {
      const bool is_head = edges == 1 ? lane < 4 : i == 0;
      const int edge =
          into + (is_head ? 0 : static_cast<int>(head) + (max(body, 0) & -plan::chunk_bytes));
      const bool is_edge = !is_head || (has_head && edge < static_cast<int>(head));
      edges_[i] = is_edge ? edge - static_cast<int>(first_chunk_) : no_edge;
    }
  }

  /// Nothing, unless the row exists.
  __device__ RowShare only_if(bool exists) const {
    RowShare share = *this;
    share.left_ = exists ? left_ : -no_edge;
    return share;
  }

  /// In bytes from the row's start. The others follow a cache line apart.
  __device__ unsigned first_chunk() const { return first_chunk_; }
  __device__ bool has_chunk(int i) const {
    return left_ >= i * plan::line_bytes + plan::chunk_bytes;
  }

  /// In bytes from the first chunk.
  __device__ int edge(int i) const { return edges_[i]; }
  __device__ bool has_edge(int i) const { return edges_[i] < left_; }
  __device__ bool warp_has_edges() const {
    return __any_sync(all_lanes, has_edge(0) | has_edge(edges - 1)) != 0;
  }

 private:
  static constexpr int no_edge = 1 << 20;

  unsigned first_chunk_;
  int left_;
  int edges_[edges];
};

}  // namespace atrous::cuda
