// Batch statistics. A lane sums a few values in fp32 around the first of them, which is stable
// however large the mean; everything after that is in fp64, in a fixed order.
#pragma once

#include <bit>

#include "cuda/core/launch.cuh"
#include "cuda/pointwise/segments.cuh"
#include "plan/workspace.hpp"

namespace atrous::cuda {

inline constexpr int statistics_warps = 8;
inline constexpr int statistics_lane_chunks = 8;
/// This many blocks' first segments are at most 16 MB, which Hopper's L2 cache holds.
inline constexpr int prefetching_blocks = 512;

struct Moments {
  double mean;
  double variance;
};

/// Sums of x and of its square: [channel][part].
struct PartialMoments {
  double2* sums = nullptr;
  int parts = 0;
  std::int64_t count = 0;

  /// A lane loads all its parts at once.
  static constexpr int lane_parts = 8;
  int least_lane_bits() const {
    return std::countr_zero(std::bit_ceil(static_cast<unsigned>(ceil_div(parts, lane_parts))));
  }

  /// Called by a whole warp, a power of two of `lanes` to a channel.
  __device__ Moments combine(int channel, int lanes) const {
    double2 total{0, 0};
    double2 loaded[lane_parts];
#pragma unroll
    for (int i = 0; i < lane_parts; ++i) {
      const int part = (lane_index() & (lanes - 1)) + i * lanes;
      loaded[i] = part < parts ? sums[channel * parts + part] : double2{0, 0};
    }
#pragma unroll
    for (const double2& partial : loaded) {
      total.x += partial.x;
      total.y += partial.y;
    }
#pragma unroll 1
    for (int bit = 1; bit < lanes; bit *= 2) {
      total.x += __shfl_xor_sync(all_lanes, total.x, bit);
      total.y += __shfl_xor_sync(all_lanes, total.y, bit);
    }
    return moments_of(total);
  }

  __device__ Moments moments_of(double2 total) const {
    const auto values = static_cast<double>(max(count, std::int64_t{1}));
    const double mean = total.x / values;
    const double variance = total.y / values - mean * mean;
    return {mean, variance < 0 ? 0 : variance};
  }
};

struct StatisticsParams {
  Signal x;
  SegmentPlan segments;
  Divisor per_row;
  Divisor channels;
  int channel_segments;
  int part_segments;
  PartialMoments partial;
  std::int64_t* batches_tracked;
};

/// The block's sum, in thread 0.
template <int Warps>
__device__ double2 sum_over_block(double2 value) {
  __shared__ double2 warp_sums[Warps];
  value = {sum_over_lanes(value.x), sum_over_lanes(value.y)};
  if (lane_index() == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x != 0) return {};
#pragma unroll
  for (int warp = 1; warp < Warps; ++warp) {
    value.x += warp_sums[warp].x;
    value.y += warp_sums[warp].y;
  }
  return value;
}

template <class T>
__device__ void add_segment(const T* row, const Segment<T>& segment, double2& total) {
  // Streaming loads are faster here, probably as a convolution's results still fill the L2 cache.
  Words chunks[statistics_lane_chunks];
#pragma unroll
  for (int i = 0; i < statistics_lane_chunks; ++i) {
    if (segment.has_chunk(i)) chunks[i] = ptx::load_streaming(row + segment.chunk(i));
  }
  if (segment.has_edge()) {
    const double value = element_of<T>(load_bits(row + segment.edge()), 0);
    total.x += value;
    total.y += value * value;
  }
  if (!segment.has_chunk(0)) return;

  const float pivot = element_of<T>(chunks[0], 0);
  float sum = 0;
  float squares = 0;
  int count = 0;
#pragma unroll
  for (int i = 0; i < statistics_lane_chunks; ++i) {
    if (!segment.has_chunk(i)) break;
    count += chunk_elements<T>;
    float chunk_sum = 0;
    float chunk_squares = 0;
#pragma unroll
    for (int e = 0; e < chunk_elements<T>; ++e) {
      const float offset = element_of<T>(chunks[i], e) - pivot;
      chunk_sum += offset;
      chunk_squares = fmaf(offset, offset, chunk_squares);
    }
    sum += chunk_sum;
    squares += chunk_squares;
  }
  const double pivots = static_cast<double>(pivot) * count;
  total.x += pivots + sum;
  total.y += squares + pivot * (pivots + 2.0 * sum);
}

template <class Arch, class T>
__global__ void __launch_bounds__(32 * statistics_warps, 4)
    statistics_kernel(const __grid_constant__ StatisticsParams params) {
  // Backwards: x's end is what its writer left in the L2 cache, and its start is needed next.
  const auto [part, channel] = params.channels.divide(static_cast<int>(gridDim.x - 1 - blockIdx.x));
  const int first = part * params.part_segments;
  const int end = min(first + params.part_segments, params.channel_segments);
  const int last = end - 1 - static_cast<int>(threadIdx.x / 32);
  if (Arch::is_hopper && blockIdx.x < prefetching_blocks && last >= first) {
    const auto [sample, segment] = params.per_row.divide(last);
    params.segments.prefetch(segment, row_of<T>(params.x, sample, channel));
  }
  ptx::await_previous_kernel();
  ptx::release_next_kernel();  // In this order: see await_inputs.
  if (blockIdx.x == 0 && threadIdx.x == 0 && params.batches_tracked != nullptr) {
    ++*params.batches_tracked;
  }
  double2 total{0, 0};
  for (int index = last; index >= first; index -= statistics_warps) {
    const auto [sample, segment] = params.per_row.divide(index);
    const T* row = row_of<T>(params.x, sample, channel);
    add_segment(row, Segment<T>(params.segments, segment, row), total);
  }
  total = sum_over_block<statistics_warps>(total);
  if (threadIdx.x == 0) {
    params.partial.sums[std::int64_t{channel} * params.partial.parts + part] = total;
  }
}

/// Enough blocks to balance any GPU, and few enough parts to combine quickly.
inline int max_statistics_parts(std::int64_t channels) {
  constexpr int warp_parts = 32 * PartialMoments::lane_parts;
  return static_cast<int>(std::min<std::int64_t>(ceil_div(2048, channels), warp_parts));
}

inline double2* take_partial_moments(WorkspaceCarver& carver, std::int64_t channels) {
  return carver.take<double2>(channels * max_statistics_parts(channels));
}

template <class Arch, class T>
PartialMoments launch_statistics(const Extent& extent, Signal x, double2* sums,
                                 std::int64_t* batches_tracked, const Context& context) {
  const SegmentPlan segments(extent.length, chunk_elements<T>, 32 * statistics_lane_chunks);
  const auto channel_segments = static_cast<int>(extent.batch * segments.per_row);
  const int part_segments =
      round_up(std::max(1, ceil_div(channel_segments, max_statistics_parts(extent.channels))),
               statistics_warps);
  const PartialMoments partial{sums, std::max(1, ceil_div(channel_segments, part_segments)),
                               extent.batch * extent.length};
  launch<Arch, statistics_kernel<Arch, T>>(
      {extent.channels * partial.parts, 32 * statistics_warps}, context,
      StatisticsParams{x, segments, Divisor(segments.per_row),
                       Divisor(static_cast<int>(extent.channels)), channel_segments, part_segments,
                       partial, batches_tracked});
  return partial;
}

}  // namespace atrous::cuda
