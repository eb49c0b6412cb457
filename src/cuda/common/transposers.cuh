// The ways in which a warp turns a block of raw rows into a block of a plane. See stage_plane.cuh.
#pragma once

#include "cuda/common/window.cuh"

namespace atrous::cuda {

template <class T>
__device__ Normalizer<T> staged_norm(SharedAddress norms, int channel) {
  return Normalizer<T>(ptx::load_shared_chunk(norms + channel * plan::chunk_bytes));
}

enum class Transform : std::uint8_t { copy, relu, leaky };

template <class T, Transform Kind>
__device__ std::uint32_t activate_pair(float low, float high, float slope) {
  if (Kind == Transform::relu) return ptx::pack<T, true>(low, high);
  return ptx::pack<T>(leaky(low, slope), leaky(high, slope));
}

/// Reads a block of raw 16-bit rows as four matrices.
template <bool Transposed>
class MatrixReader {
 public:
  static constexpr int batch = 4;

  template <class T>
  __device__ MatrixReader(const Window<T>& window, Channels channels) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      read_[odd] = window.raw_offset(channels, lane_index() % 8, 4 * odd + lane_index() / 8) -
                   odd * plan::block_bytes;
    }
  }

  __device__ Words read(SharedAddress at, int block) const {
    return ptx::load_matrices<Transposed>(at + read_[block % 2]);
  }

 private:
  int read_[2];
};

/// 16-bit types: a lane holds pairs of positions of one channel, and the store undoes its shift.
template <class T, bool AsMatrices>
class PositionPairTransposer : public MatrixReader<false> {
 public:
  __device__ PositionPairTransposer(const Window<T>& window, Channels channels, SharedAddress norms)
      : MatrixReader(window, channels), normalize_(staged_norm<T>(norms, lane_index() / 4)) {
    const int channel = lane_index() / 4;
    if constexpr (AsMatrices) {
      reach_ = window.shift(channels.first);
      write_ = (lane_index() - reach_) * plan::chunk_bytes;
    } else {
      // Two channels share each word, so they must write rows of different parity to miss each
      // other's banks.
      swaps_ = window.has_odd_stride() ? 0 : channel % 2;
      const int row = lane_index() % 4 * 2 - window.shift(channels.at(channel));
      write_ = row * plan::chunk_bytes + 2 * channel;
    }
  }

  /// How far raw elements lie beyond their rows, at most.
  __device__ int reach() const { return reach_; }

  template <Transform Kind>
  __device__ void write(SharedAddress at, Words pairs, float slope) const {
#pragma unroll
    for (std::uint32_t& pair : pairs.at) {
      if (Kind == Transform::copy) continue;
      pair = activate_pair<T, Kind>(normalize_(element_of<T>(pair, 0)),
                                    normalize_(element_of<T>(pair, 1)), slope);
    }
    if constexpr (AsMatrices) {
      ptx::store_matrices<true>(at + write_, pairs);
    } else {
      const SharedAddress first = at + write_ + swaps_ * plan::chunk_bytes;
      const SharedAddress second = at + write_ + (1 - swaps_) * plan::chunk_bytes;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::store_shared<2>(first + i * 8 * plan::chunk_bytes, pairs.at[i] >> 16 * swaps_);
        ptx::store_shared<2>(second + i * 8 * plan::chunk_bytes, pairs.at[i] >> (16 - 16 * swaps_));
      }
    }
  }

 private:
  Normalizer<T> normalize_;
  int write_;
  int swaps_ = 0;
  int reach_ = 7;
};

/// 16-bit types: a lane holds positions of a pair of equally aligned channels, and stores words.
template <class T>
class ChannelPairTransposer : public MatrixReader<true> {
 public:
  __device__ ChannelPairTransposer(const Window<T>& window, Channels channels, SharedAddress norms)
      : MatrixReader(window, channels) {
    const int first = lane_index() % 4 * 2;
#pragma unroll
    for (int c = 0; c < 2; ++c) normalize_[c] = staged_norm<T>(norms, first + c);
    write_ = (lane_index() / 4 - window.shift(channels.at(first))) * plan::chunk_bytes + 2 * first;
  }

  __device__ static int reach() { return 7; }

  template <Transform Kind>
  __device__ void write(SharedAddress at, Words pairs, float slope) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      std::uint32_t& pair = pairs.at[i];
      if (Kind != Transform::copy) {
        pair = activate_pair<T, Kind>(normalize_[0](element_of<T>(pair, 0)),
                                      normalize_[1](element_of<T>(pair, 1)), slope);
      }
      ptx::store_shared<4>(at + write_ + i * 8 * plan::chunk_bytes, pair);
    }
  }

 private:
  Normalizer<T> normalize_[2];
  int write_;
};

/// fp32: a lane holds all four channels of one position, and the load undoes their shifts.
template <bool Split>
class WordTransposer {
 public:
  static constexpr int batch = 4;

  __device__ WordTransposer(const Window<float>& window, Channels channels, SharedAddress norms,
                            Part part, int skew)
      : part_(part), write_(lane_index() * plan::chunk_bytes - skew) {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      normalize_[c] = staged_norm<float>(norms, c);
      const unsigned byte = 4 * lane_index() + window.line_offset(channels.at(c));
      read_[c] =
          plan::raw_offset(4, 0, c, 0) +
          static_cast<int>(byte / plan::line_bytes * plan::block_bytes + byte % plan::line_bytes);
    }
  }

  __device__ static int reach() { return 0; }

  __device__ Words read(SharedAddress at, int /*block*/) const {
    Words values;
#pragma unroll
    for (int c = 0; c < 4; ++c) values.at[c] = ptx::load_shared<4>(at + read_[c]);
    return values;
  }

  template <Transform Kind>
  __device__ void write(SharedAddress at, const Words& values, float slope) const {
    ptx::store_shared_chunk(at + write_, make_chunk<float>([&](int c) {
                              const float x = element_of<float>(values, c);
                              if (Kind == Transform::copy) return tf32_operand<Split>(x, part_);
                              const float z = normalize_[c](x);
                              if (Kind == Transform::leaky)
                                return tf32_operand<Split>(leaky(z, slope), part_);
                              return Split ? split_part(ptx::relu(z), part_)
                                           : ptx::round_to_tf32<true>(z);
                            }));
  }

 private:
  Normalizer<float> normalize_[4];
  Part part_;
  int write_;
  int read_[4];
};

}  // namespace atrous::cuda
