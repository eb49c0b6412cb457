// The first half of staging: raw, asynchronous copies of a window of positions.
#pragma once

#include "cuda/common/element.cuh"

namespace atrous::cuda {

/// `rows` consecutive positions of one sample, of which [begin, end) lie inside the tensor.
template <class T>
class Window {
  static constexpr int line_bytes = plan::line_bytes;

 public:
  int rows;
  int begin;
  int end;

  __device__ Window(const Signal& signal, int channels, std::int64_t length, int sample,
                    std::int64_t first_position, int row_count)
      : rows(row_count),
        begin(clamp_row(-first_position)),
        end(clamp_row(length - first_position)),
        origin_(reinterpret_cast<std::uintptr_t>(row_of<T>(signal, sample, 0) + first_position)),
        pitch_(signal.channel_stride * element_bytes<T>),
        channels_(channels),
        plain_channels_(length - first_position >= rows + chunk_elements<T> ? channels
                        : pitch_ < plan::chunk_bytes                        ? 0
                                                                            : channels - 1) {}

  __device__ bool is_empty(int first_channel) const {
    return begin >= end || first_channel >= channels_;
  }

  /// Copies are of aligned chunks, so row r of a channel is its raw element r + shift, and its raw
  /// chunk 0 lies `phase` chunks into a cache line.
  __device__ int shift(int channel) const {
    return line_offset(channel) % plan::chunk_bytes / element_bytes<T>;
  }
  __device__ int phase(int channel) const { return line_offset(channel) / plan::chunk_bytes; }
  __device__ unsigned line_offset(int channel) const {
    return (static_cast<unsigned>(origin_) + channel * static_cast<unsigned>(pitch_)) % line_bytes;
  }
  __device__ bool has_one_shift() const { return pitch_ % plan::chunk_bytes == 0; }
  __device__ bool has_odd_stride() const { return (pitch_ & element_bytes<T>) != 0; }

  /// Copies to plan::raw_offset, eight lanes to a cache line. A channel that the tensor lacks
  /// becomes zeros. Rows outside are left undefined.
  template <int Channels>
  __device__ void request(int first_channel, SharedAddress to) const {
    if (is_empty(first_channel)) return;
    constexpr int stride = Channels * line_bytes;
    constexpr int batch = 6;
    const bool is_plain = first_channel + Channels <= plain_channels_;
    const int bytes = (end - begin) * element_bytes<T>;
    const int lane = lane_index() % plan::line_chunks;
    std::uintptr_t start =
        origin_ + begin * element_bytes<T> + (first_channel + lane_index() / 8) * pitch_;
#pragma unroll
    for (int four = 0; four < Channels; four += 4, start += 4 * pitch_) {
      const int channel = four + lane_index() / 8;
      const unsigned row_offset =
          (static_cast<unsigned>(start) - begin * element_bytes<T>) % line_bytes;
      const int phase = static_cast<int>(row_offset / plan::chunk_bytes);
      const int first_line = static_cast<int>((row_offset + begin * element_bytes<T>) / line_bytes);
      std::uintptr_t from = start / line_bytes * line_bytes + lane * plan::chunk_bytes;
      SharedAddress at =
          to + first_line * stride + plan::raw_offset(Channels, channel, phase, lane - phase);
      int left = static_cast<int>(start - from) + bytes;
      const auto is_inside = [&] { return left > 0 && left < bytes + plan::chunk_bytes; };
      if (is_plain) {
#pragma unroll 1
        for (int done = 1 - line_bytes;; done += batch * line_bytes) {
#pragma unroll
          for (int i = 0; i < batch; ++i) {
            ptx::copy_async_if(i == 0 ? is_inside() : left > i * line_bytes, at + i * stride,
                               from + i * line_bytes);
          }
          if (done + batch * line_bytes >= bytes) break;  // Moving on would wait for the copies.
          at += batch * stride, from += batch * line_bytes, left -= batch * line_bytes;
        }
      } else {
#pragma unroll 1
        for (; left > 0; at += stride, from += line_bytes, left -= line_bytes) {
          if (!is_inside()) continue;
          if (first_channel + channel < channels_) {
            ptx::copy_async_part(at, from, min(left, plan::chunk_bytes));
          } else {
            ptx::store_shared_chunk(at, {});
          }
        }
      }
    }
  }

 private:
  __device__ int clamp_row(std::int64_t row) const {
    return row < 0 ? 0 : row > rows ? rows : static_cast<int>(row);
  }

  std::uintptr_t origin_;  // Row 0 of channel 0, even if that lies outside.
  std::int64_t pitch_;
  int channels_;
  int plain_channels_;  // Those whose last chunk cannot straddle the end of the allocation.
};

}  // namespace atrous::cuda
