// The ways in which a warp turns a block of raw rows into a block of a plane. See plane.cuh.
#pragma once

#include "cuda/stage/window.cuh"

namespace atrous::cuda {

static_assert(plan::block_rows == 32, "a block has a row for each lane");
static_assert(plan::plane_lead_bytes >= 7 * plan::chunk_bytes, "stores start up to 7 rows early");

template <class T>
__device__ Normalizer<T> staged_norm(NormTable norms, int channel) {
  return Normalizer<T>(ptx::load_shared_chunk(norms.at(channel)));
}

/// In place of an activation's definition, where there is no norm either.
struct Unchanged {};

/// Rounding has a free ReLU.
template <class T, class Function>
__device__ std::uint32_t activate_pair(Function function, float low, float high) {
  if constexpr (std::is_same_v<Function, Relu>) {
    return ptx::pack<T, true>(low, high);
  } else if constexpr (std::is_same_v<Function, Unchanged>) {
    return ptx::pack<T>(low, high);
  } else {
    return ptx::pack<T>(function.value(low), function.value(high));
  }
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
  __device__ PositionPairTransposer(const Window<T>& window, Channels channels, NormTable norms)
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

  template <class Function>
  __device__ void write(SharedAddress at, Words pairs, Function function) const {
#pragma unroll
    for (std::uint32_t& pair : pairs.at) {
      if (std::is_same_v<Function, Unchanged>) continue;
      pair = activate_pair<T>(function, normalize_(element_of<T>(pair, 0)),
                              normalize_(element_of<T>(pair, 1)));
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
  __device__ ChannelPairTransposer(const Window<T>& window, Channels channels, NormTable norms)
      : MatrixReader(window, channels) {
    const int first = lane_index() % 4 * 2;
#pragma unroll
    for (int c = 0; c < 2; ++c) normalize_[c] = staged_norm<T>(norms, first + c);
    write_ = (lane_index() / 4 - window.shift(channels.at(first))) * plan::chunk_bytes + 2 * first;
  }

  __device__ static int reach() { return 7; }

  template <class Function>
  __device__ void write(SharedAddress at, Words pairs, Function function) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      std::uint32_t& pair = pairs.at[i];
      if (!std::is_same_v<Function, Unchanged>) {
        pair = activate_pair<T>(function, normalize_[0](element_of<T>(pair, 0)),
                                normalize_[1](element_of<T>(pair, 1)));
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

  __device__ WordTransposer(const Window<float>& window, Channels channels, NormTable norms,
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

  template <class Function>
  __device__ void write(SharedAddress at, const Words& values, Function function) const {
    const auto operand = [&](int c) {
      const float x = element_of<float>(values, c);
      if constexpr (std::is_same_v<Function, Unchanged>) {
        return tf32_operand<Split>(x, part_);
      } else if constexpr (std::is_same_v<Function, Relu>) {
        const float z = normalize_[c](x);
        return Split ? split_part(ptx::relu(z), part_) : ptx::round_to_tf32<true>(z);
      } else {
        return tf32_operand<Split>(function.value(normalize_[c](x)), part_);
      }
    };
    ptx::store_shared_chunk(at + write_, make_chunk<float>(operand));
  }

 private:
  Normalizer<float> normalize_[4];
  Part part_;
  int write_;
  int read_[4];
};

}  // namespace atrous::cuda
