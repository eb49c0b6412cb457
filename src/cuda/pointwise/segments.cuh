// How the streaming kernels cut a row among warps: equal segments of aligned chunks.
#pragma once

#include "cuda/core/element.cuh"

namespace atrous::cuda {

struct Extent {
  std::int64_t batch;
  std::int64_t channels;
  std::int64_t length;
};

inline Extent input_extent(const Problem& problem) {
  return {problem.batch, problem.in_channels, problem.length};
}
inline Extent output_extent(const Problem& problem) {
  return {problem.batch, problem.out_channels, problem.output_length()};
}

struct SegmentPlan {
  std::int64_t length;
  int per_row;
  int chunks;  // Of a segment: even, to keep to whole 32-byte sectors.

  SegmentPlan(std::int64_t row_length, int width, int most_chunks)
      : length(row_length),
        per_row(static_cast<int>(ceil_div(ceil_div(length, width), most_chunks))),
        chunks(static_cast<int>(round_up(ceil_div(ceil_div(length, width), per_row), 2))) {}

  /// Asks the L2 cache for a segment, a line to a lane.
  template <class T>
  __device__ void prefetch(int index, const T* row) const {
    const int chunk = lane_index() * plan::line_chunks;
    const std::int64_t at = (std::int64_t{index} * chunks + chunk) * chunk_elements<T>;
    ptx::prefetch_to_l2_if(chunk < chunks && at < length,
                           reinterpret_cast<std::uintptr_t>(row + at));
  }
};

/// One lane's share of one segment, as element indices into the row.
template <class T>
class Segment {
  static constexpr int width = chunk_elements<T>;

 public:
  Segment() = default;
  __device__ Segment(const SegmentPlan& plan, int index, const T* row) {
    const std::int64_t head = min(std::int64_t{-misalignment(row) & (width - 1)}, plan.length);
    const std::int64_t body_chunks = (plan.length - head) / width;
    const std::int64_t first_chunk = std::int64_t{index} * plan.chunks;
    chunks_ = static_cast<int>(min(std::int64_t{plan.chunks}, body_chunks - first_chunk));
    first_ = head + (first_chunk + lane_index()) * width;
    // The first segment also takes the row's ragged ends, one element to a lane.
    edge_ = lane_index() + (lane_index() < head ? 0 : body_chunks * width);
    has_edge_ = index == 0 && edge_ < plan.length;
  }

  __device__ bool has_chunk(int i) const { return 32 * i + lane_index() < chunks_; }
  __device__ std::int64_t chunk(int i) const { return first_ + std::int64_t{i} * 32 * width; }
  __device__ bool has_edge() const { return has_edge_; }
  __device__ std::int64_t edge() const { return edge_; }

 private:
  std::int64_t first_ = 0;
  std::int64_t edge_ = 0;
  int chunks_ = 0;
  bool has_edge_ = false;
};

}  // namespace atrous::cuda
