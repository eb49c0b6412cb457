// One warp stages one plane: it requests the raw rows and, once they have landed, normalises,
// activates and transposes them in place. See plan/layout.hpp.
#pragma once

#include "cuda/common/window.cuh"

namespace atrous::cuda {

/// What happens to x on its way to the tensor cores.
struct Prologue {
  const ChannelNorm* norm = nullptr;
  float slope = 1;
};

template <class T, class Operand = T>
__device__ void request_plane(const Window<T>& window, Channels channels, SharedAddress plane) {
  window.template request<chunk_elements<Operand>>(channels, plane);
}

/// A plane's norms can travel in its lead, which is not written until they have been read.
__device__ inline SharedAddress lead_of(SharedAddress plane) {
  return plane - plan::plane_lead_bytes;
}

template <class Operand>
__device__ void request_norms(const Prologue& prologue, Channels channels, int channel_count,
                              SharedAddress plane) {
  if (lane_index() >= chunk_elements<Operand>) return;
  const SharedAddress to = lead_of(plane) + lane_index() * plan::chunk_bytes;
  const int channel = channels.at(lane_index());
  if (prologue.norm != nullptr && channel < channel_count) {
    ptx::copy_async(to, prologue.norm + channel);
  } else {
    ptx::store_shared_chunk(to, identity_norm());
  }
}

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

/// 16-bit types: a lane holds pairs of positions of one channel, and the store undoes its shift.
template <class T, bool AsMatrices>
class PairTransposer {
 public:
  static constexpr int batch = 4;

  __device__ PairTransposer(const Window<T>& window, Channels channels, SharedAddress norms)
      : normalize_(staged_norm<T>(norms, lane_index() / 4)) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      read_[odd] = window.raw_offset(channels, lane_index() % 8, 4 * odd + lane_index() / 8) -
                   odd * plan::block_bytes;
    }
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

  __device__ Words read(SharedAddress at, int block) const {
    return ptx::load_matrices<false>(at + read_[block % 2]);
  }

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
  int read_[2];
  int write_;
  int swaps_ = 0;
  int reach_ = 7;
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

/// Upwards, because a block's raw data is read before or with the writes that cover it. Reads may
/// run a little past the plane, but nothing comes of them.
template <Transform Kind, class Transposer>
__device__ void transpose_blocks(const Transposer& transposer, SharedAddress at, int blocks,
                                 float slope) {
  constexpr int batch = Transposer::batch;
  decltype(transposer.read(at, 0)) raw[batch];
  constexpr int step = plan::block_bytes;
#pragma unroll
  for (int b = 0; b < batch; ++b) raw[b] = transposer.read(at + b * step, b);
#pragma unroll 1
  for (; blocks > batch; blocks -= batch, at += batch * step) {
    __syncwarp();
#pragma unroll
    for (int b = 0; b < batch; ++b) {
      transposer.template write<Kind>(at + b * step, raw[b], slope);
      if (b < 2 || b + batch < blocks) raw[b] = transposer.read(at + (b + batch) * step, b);
    }
  }
  __syncwarp();
#pragma unroll
  for (int b = 0; b < batch; ++b) {
    if (b > 0 && b >= blocks) break;
    transposer.template write<Kind>(at + b * step, raw[b], slope);
  }
}

template <class T, class Transposer>
__device__ void transpose_plane(const Transposer& transposer, const Window<T>& window,
                                const Prologue& prologue, SharedAddress plane) {
  const int begin = window.begin >> 6 << 1;  // Even, as a raw group may span two blocks.
  const int blocks = ((window.end + transposer.reach() + 31) >> 5) - begin;
  const SharedAddress first = plane + begin * plan::block_bytes;
  if (prologue.slope == 0) {
    transpose_blocks<Transform::relu>(transposer, first, blocks, 0);
  } else if (prologue.slope != 1 || prologue.norm != nullptr) {
    transpose_blocks<Transform::leaky>(transposer, first, blocks, prologue.slope);
  } else {
    transpose_blocks<Transform::copy>(transposer, first, blocks, 1);
  }
}

__device__ inline void zero_rows(SharedAddress plane, int begin, int end) {
#pragma unroll 1
  for (int row = begin + lane_index(); row < end; row += 32) {
    ptx::store_shared_chunk(plane + row * plan::chunk_bytes, {});
  }
}

/// The padding comes after the activation.
template <class T>
__device__ void pad_plane(const Window<T>& window, SharedAddress plane) {
  if (window.begin == 0 && window.end == window.rows) return;
  __syncwarp();
  zero_rows(plane, 0, window.begin);
  zero_rows(plane, window.end, window.rows);
}

/// The whole warp's copies must have landed. An fp32 plane can end up `skew` bytes early.
template <class T, bool Split>
__device__ void finish_plane(const Window<T>& window, const Prologue& prologue, Channels channels,
                             Part part, SharedAddress plane, SharedAddress norms, int skew = 0) {
  if (window.is_empty(channels.first)) return zero_rows(plane - skew, 0, window.rows);
  if constexpr (sizeof(T) == 4) {
    transpose_plane(WordTransposer<Split>(window, channels, norms, part, skew), window, prologue,
                    plane);
  } else if (ptx::has_store_matrices && window.has_one_shift(channels)) {
    transpose_plane(PairTransposer<T, ptx::has_store_matrices>(window, channels, norms), window,
                    prologue, plane);
  } else {
    transpose_plane(PairTransposer<T, false>(window, channels, norms), window, prologue, plane);
  }
  pad_plane(window, plane - skew);
}

}  // namespace atrous::cuda
