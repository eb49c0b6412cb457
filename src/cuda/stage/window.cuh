// The first half of staging: raw, asynchronous copies of a window of positions.
#pragma once

#include "cuda/core/tiles.cuh"
#include "plan/machine.hpp"

namespace atrous::cuda {

using plan::Channels;

/// A tensor to be staged.
struct Source {
  std::uintptr_t data;
  std::int64_t sample_pitch;  // In bytes, likewise `pitch`.
  std::int64_t pitch;
  std::int64_t length;
  int channels;
  int inner_channels;  // Those whose last chunk cannot straddle the end of the allocation.
  plan::PlaneOrder order;
  int swizzle_shift;
  int dealt_swizzle_shift;

  Source(const Signal& signal, int element_size, int operand_size, int channel_count,
         std::int64_t row_length)
      : data(reinterpret_cast<std::uintptr_t>(signal.data)),
        sample_pitch(signal.batch_stride * element_size),
        pitch(signal.channel_stride * element_size),
        length(row_length),
        channels(channel_count),
        inner_channels(pitch < plan::chunk_bytes ? 0 : channels - 1),
        order(operand_size, channels, pitch),
        swizzle_shift(plan::swizzle_shift(pitch)),
        dealt_swizzle_shift(plan::swizzle_shift(pitch * order.step())) {
    const auto bits = data | sample_pitch | pitch | length * element_size;
    if (bits % plan::chunk_bytes == 0) inner_channels = channels;
  }
};

inline Source input_source(const plan::ConvShape& shape, const Signal& signal, int operand_bytes) {
  return {signal, shape.element_bytes, operand_bytes, shape.in_channels, shape.in_length};
}
inline Source output_source(const plan::ConvShape& shape, const Signal& signal) {
  return {signal, shape.element_bytes, shape.element_bytes, shape.out_channels, shape.out_length};
}

/// `rows` consecutive positions of one sample, of which [begin, end) lie inside the tensor.
template <class T>
class Window {
  static constexpr int line_bytes = plan::line_bytes;

 public:
  int rows;
  int begin;
  int end;

  __device__ Window(const Source& source, int sample, std::int64_t first_position, int row_count)
      : rows(row_count),
        begin(clamp_row(-first_position)),
        end(clamp_row(source.length - first_position)),
        source_(source),
        origin_(source.data + static_cast<unsigned>(sample) * source.sample_pitch +
                first_position * element_bytes<T>),
        plain_channels_(source.length - first_position >= rows + chunk_elements<T>
                            ? source.channels
                            : source.inner_channels) {}

  /// Only for an order without pairs.
  __device__ Channels channels_of(int plane) const {
    return source_.order.channels_of<false>(plane, element_bytes<T>);
  }
  __device__ bool has_channel(int channel) const { return channel < source_.channels; }
  __device__ bool is_empty(int first_channel) const {
    return begin >= end || !has_channel(first_channel);
  }

  /// How many bytes into a cache line a channel's row 0 lies.
  __device__ unsigned line_offset(int channel) const {
    return (static_cast<unsigned>(origin_) + channel * static_cast<unsigned>(source_.pitch)) %
           line_bytes;
  }
  /// How many elements into a chunk.
  __device__ int shift(int channel) const {
    return line_offset(channel) % plan::chunk_bytes / element_bytes<T>;
  }
  __device__ bool has_one_shift(Channels channels) const {
    return !channels.are_paired() &&
           (static_cast<unsigned>(source_.pitch) * channels.step) % plan::chunk_bytes == 0;
  }
  __device__ bool has_odd_stride() const { return (source_.pitch & element_bytes<T>) != 0; }

  /// Where one of eight channels has its raw chunk, counted from the one that holds row 0.
  __device__ int raw_offset(Channels channels, int index, int chunk) const {
    return plan::raw_offset(8, swizzle_shift(channels), index,
                            chunk + line_offset(channels.at(index)) / plan::chunk_bytes);
  }

  __device__ std::uintptr_t address_of(int channel, int row) const {
    return origin_ + static_cast<unsigned>(channel) * source_.pitch + row * element_bytes<T>;
  }

  /// Asks the L2 cache for a channel's first rows, a line to a lane.
  __device__ void prefetch(int channel) const {
    const int row = begin + lane_index() * (line_bytes / element_bytes<T>);
    ptx::prefetch_to_l2_if(row < end, address_of(channel, row));
  }

  /// Copies to plan::raw_offset, eight lanes to a cache line. A channel that the tensor lacks
  /// becomes zeros. Rows outside are left undefined.
  template <int Count>
  __device__ void request(Channels channels, SharedAddress to) const {
    if (is_empty(channels.first)) return;
    constexpr int quads = Count / 4;
    constexpr int stride = Count * line_bytes;
    const int bytes = (end - begin) * element_bytes<T>;
    const int skipped = begin * element_bytes<T>;
    Line lines[quads];
#pragma unroll
    for (int q = 0; q < quads; ++q) {
      const int index = 4 * q + lane_index() / 8;
      const std::uintptr_t start = address_of(channels.at(index), begin);
      const int lane_offset = lane_index() % 8 * plan::chunk_bytes;
      const int into = static_cast<int>(start % line_bytes);
      lines[q] = {(start & ~std::uintptr_t{line_bytes - 1}) | lane_offset,
                  to + ((skipped + line_bytes - 1 - into) >> 7) * stride +
                      plan::raw_offset(Count, swizzle_shift(channels), index, lane_index() % 8),
                  into - lane_offset + bytes};
    }

    if (channels.at(Count - 1) >= plain_channels_) [[unlikely]] {
#pragma unroll
      for (int q = 0; q < quads; ++q) {
        copy_with_care(lines[q], bytes, stride, has_channel(channels.at(4 * q + lane_index() / 8)));
      }
      return;
    }

    constexpr int batch = 12 / quads;
#pragma unroll 1
    for (int most = bytes + line_bytes - 1;; most -= batch * line_bytes) {
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (i > 0 && i % 3 == 0 && most <= i * line_bytes) return;
#pragma unroll
        for (const Line& line : lines) {
          ptx::copy_async_if(i == 0 ? line.is_inside(bytes) : line.left > i * line_bytes,
                             line.to + i * stride, line.from + i * line_bytes);
        }
      }
      if (most <= batch * line_bytes) return;  // Moving on would wait for the copies to start.
#pragma unroll
      for (Line& line : lines) line.advance(batch, stride);
    }
  }

 private:
  /// A lane's chunk of one cache line.
  struct Line {
    std::uintptr_t from;
    SharedAddress to;
    int left;  // Bytes from here to the end of the row.

    __device__ bool is_inside(int bytes) const {
      return left > 0 && left < bytes + plan::chunk_bytes;
    }
    __device__ void advance(int count, int stride) {
      from += std::int64_t{count} * line_bytes;
      to += count * stride;
      left -= count * line_bytes;
    }
  };

  /// Reads nothing beyond the row. (A chunk's zero-filling copy counts as a whole read in
  /// memcheck.)
  __device__ static void copy_with_care(Line line, int bytes, int stride, bool exists) {
#pragma unroll 1
    for (; line.left > 0; line.advance(1, stride)) {
      if (!line.is_inside(bytes)) continue;
      if (!exists) {
        ptx::store_shared_chunk(line.to, {});
      } else if (line.left >= plan::chunk_bytes) {
        ptx::copy_async_if(true, line.to, line.from);
      } else {
        int done = 0;
#pragma unroll 1
        for (; done + 4 <= line.left; done += 4)
          ptx::copy_word_async(line.to + done, line.from + done);
        if (sizeof(T) == 2 && done < line.left) {
          ptx::store_shared<2>(line.to + done, load_bits(pointer_to<const T>(line.from + done)));
        }
      }
    }
  }

  __device__ int swizzle_shift(Channels channels) const {
    return channels.step == 1 ? source_.swizzle_shift : source_.dealt_swizzle_shift;
  }

  __device__ int clamp_row(std::int64_t row) const {
    return row < 0 ? 0 : row > rows ? rows : static_cast<int>(row);
  }

  const Source& source_;
  std::uintptr_t origin_;  // Row 0 of channel 0, even if that lies outside.
  int plain_channels_;
};

}  // namespace atrous::cuda
