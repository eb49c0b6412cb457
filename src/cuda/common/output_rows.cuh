// Where a warp's results go, and how those rows meet 16-byte boundaries.
#pragma once

#include <algorithm>

#include "cuda/common/element.cuh"

namespace atrous::cuda {

/// The part of the output that one warp holds.
struct Patch {
  int sample;
  int first_channel;
  int channels;  // From the first to the tensor's last.
  std::int64_t position;
  int length;   // Inside the tensor.
  int stretch;  // Counts the stretches of positions that a channel is cut into.
};

/// How the rows of a Finisher's tensors meet 16-byte boundaries.
struct Alignment {
  bool is_ragged;    // Some row of the output starts or ends off a boundary.
  bool sides_match;  // Each side's rows start as the output's do.
  bool can_stash;    // The last side is there too, and whole words of it hold its ragged ends.

  template <class T, class Finisher>
  static Alignment of(const Finisher& finisher, std::int64_t length) {
    const Signal output = finisher.output;
    const bool is_ragged = !are_aligned_alike<T>(output, {}) || length % chunk_elements<T> != 0;
    const bool sides_match = std::ranges::all_of(finisher.sides, [&](const Signal& side) {
      return side.data == nullptr || are_aligned_alike<T>(side, output);
    });
    const bool is_present = finisher.sides[Finisher::side_count - 1].data != nullptr;
    return {is_ragged, sides_match, is_present && sides_match && (sizeof(T) == 4 || !is_ragged)};
  }
};

/// One of eight lanes' share of a row: every eighth whole chunk, and one element of each ragged
/// end. Offsets are bytes from the row's first element.
template <class T>
class RowShare {
 public:
  __device__ RowShare(unsigned head, int bytes, unsigned lane)
      : head_(head), lane_(lane), body_(bytes - static_cast<int>(head)) {}

  /// What precedes the first whole chunk.
  __device__ unsigned head() const { return head_; }

  /// The others follow a cache line apart.
  __device__ unsigned first_chunk() const { return head_ + lane_ * plan::chunk_bytes; }
  __device__ bool has_chunk(int i) const {
    return body_ - static_cast<int>(lane_ * plan::chunk_bytes) >=
           i * plan::line_bytes + plan::chunk_bytes;
  }

  __device__ unsigned edge(int i) const {
    return lane_ * element_bytes<T> + (i == 0 ? 0 : head_ + (body_ & -plan::chunk_bytes));
  }
  __device__ bool has_edge(int i) const {
    const int bytes = i == 0 ? static_cast<int>(head_) + min(body_, 0)
                             : min(body_ & (plan::chunk_bytes - 1), body_);
    return static_cast<int>(lane_ * element_bytes<T>) < bytes;
  }

 private:
  unsigned head_;
  unsigned lane_;
  int body_;
};

}  // namespace atrous::cuda
