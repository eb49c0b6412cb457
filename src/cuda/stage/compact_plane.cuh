// Stages fp32 input as a plane of fp16. See plane.cuh and compact_range.cuh.
#pragma once

#include "cuda/stage/compact_range.cuh"
#include "cuda/stage/plane.cuh"

namespace atrous::cuda {

/// A lane holds positions four apart of one channel, and the store undoes its shift.
template <bool AsMatrices>
class CompactTransposer {
 public:
  static constexpr int batch = 2;
  struct Raw {
    Words halves[2];
  };

  __device__ CompactTransposer(const Window<float>& window, Channels channels, Plane plane,
                               const Normalizer<float>& normalize)
      : normalize_(normalize) {
    const int lane = lane_index();
#pragma unroll
    for (int half = 0; half < 2; ++half)
      read_[half] = window.raw_offset(channels, lane % 8, 4 * half + lane / 8) - plane.start;
    if constexpr (AsMatrices) {
      reach_ = window.shift(channels.first);
      write_ = (lane / 8 * 8 + lane % 8 / 2 + lane % 2 * 4 - reach_) * plan::chunk_bytes;
    } else {
      write_ = (lane % 4 - window.shift(channels.at(lane / 4))) * plan::chunk_bytes + lane / 4 * 2;
    }
  }

  __device__ int reach() const { return reach_; }

  /// Raw blocks lie twice as far into the plane as finished ones.
  __device__ Raw read(SharedAddress at, int /*block*/) const {
    return {ptx::load_matrices<false>(2 * at + read_[0]),
            ptx::load_matrices<false>(2 * at + read_[1])};
  }

  template <class Function>
  __device__ void write(SharedAddress at, const Raw& raw, Function function) const {
    const auto value = [&](int i) {
      return normalize_(element_of<float>(raw.halves[i / 4], i % 4));
    };
    Words pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs.at[i] = activate_pair<__half>(function, value(2 * i), value(2 * i + 1));
    if constexpr (AsMatrices) {
      ptx::store_matrices<true>(at + write_, pairs);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        ptx::store_shared<2>(at + write_ + 4 * i * plan::chunk_bytes,
                             pairs.at[i / 2] >> i % 2 * 16);
    }
  }

 private:
  Normalizer<float> normalize_;
  SharedAddress read_[2];
  int write_;
  int reach_ = 3;
};

/// Whether each channel is all zeros, or has a value that dwarfs fp16's finest step. Four lanes
/// read a channel.
__device__ inline bool is_clear_of_underflow(const Window<float>& window, Channels channels,
                                             Plane plane, const Normalizer<float>& normalize) {
  constexpr unsigned all_channels = 0x11111111U;
  const auto channels_with = [](bool condition) {
    const unsigned lanes = __ballot_sync(all_lanes, condition);
    return (lanes | lanes >> 1 | lanes >> 2 | lanes >> 3) & all_channels;
  };
  const auto magnitude = [&](std::uint32_t x) { return fabsf(normalize(__uint_as_float(x))); };
  const int index = lane_index() / 4;
  const int begin = window.begin + window.shift(channels.at(index));
  const int last = begin + (window.end - window.begin) - 1;
  const bool is_dead =
      !window.has_channel(channels.at(index)) || (normalize.scale == 0 && normalize.shift == 0);

  // The first values nearly always tell.
  const int place = min(begin + lane_index() % 4, last);
  const std::uint32_t first = ptx::load_shared<4>(
      plane.start + window.raw_offset(channels, index, place >> 2) + (place & 3) * 4);
  float peak = is_dead ? least_compact_peak : magnitude(first);
  if (channels_with(peak >= least_compact_peak) == all_channels) return true;

#pragma unroll 2
  for (int done = 0; done < window.end - window.begin; done += 16) {
    const int chunk = min(((begin + done) >> 2) + 1 + lane_index() % 4, last >> 2);
    const Words x = ptx::load_shared_chunk(plane.start + window.raw_offset(channels, index, chunk));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (4 * chunk + i >= begin && 4 * chunk + i <= last) peak = fmaxf(peak, magnitude(x.at[i]));
    }
  }
  return channels_with(peak > 0) == channels_with(peak >= least_compact_peak);
}

/// Moves `rows` rows, and perhaps a few more, `distance` rows towards the plane's start.
__device__ inline void slide_plane(Plane plane, int distance, int rows) {
  constexpr int blocks = plan::slide_rows / plan::block_rows;
  SharedAddress to = plane.row(lane_index());
#pragma unroll 1
  for (; rows > 0; rows -= plan::slide_rows, to += blocks * plan::block_bytes) {
    Words chunks[blocks];
#pragma unroll
    for (int b = 0; b < blocks; ++b)
      chunks[b] = ptx::load_shared_chunk(to + distance * plan::chunk_bytes + b * plan::block_bytes);
    __syncwarp();
#pragma unroll
    for (int b = 0; b < blocks; ++b) ptx::store_shared_chunk(to + b * plan::block_bytes, chunks[b]);
  }
  __syncwarp();
}

/// As `stage_plane`. Returns false if fp16 is too coarse for the values.
__device__ inline bool stage_compact_plane(const Window<float>& window, const Prologue& prologue,
                                           Channels channels, Plane plane, NormTable norms) {
  if (window.is_empty(channels.first)) {
    zero_rows(plane, 0, window.rows);
    return true;
  }
  const Normalizer<float> normalize = staged_norm<float>(norms, lane_index() / 4);
  const bool fits = is_clear_of_underflow(window, channels, plane, normalize);
  if (window.has_one_shift(channels)) {
    transpose_plane(CompactTransposer<true>(window, channels, plane, normalize), window, prologue,
                    plane);
  } else {
    transpose_plane(CompactTransposer<false>(window, channels, plane, normalize), window, prologue,
                    plane);
  }
  pad_plane(window, plane);
  return fits;
}

}  // namespace atrous::cuda
