// What the convolution kernel does with its results. See epilogue.cuh. An absent side arrives as
// zeros. A chunk that does not exist holds anything.
#pragma once

#include "cuda/core/element.cuh"

namespace atrous::cuda {

template <class T, int Count>
__device__ void activate_chunks(Words (&chunks)[Count], Activation activation) {
  if (is_identity(activation)) return;
  with_kind(activation, [&](auto function) {
#pragma unroll
    for (Words& chunk : chunks) {
      chunk = make_chunk<T>([&](int i) {
        const float x = element_of<T>(chunk, i);
        // ReLU shares this code, which is short of room. Clamping first maps -infinity to 0.
        return function.value(is_relu(activation) ? ptx::relu(x) : x);
      });
    }
  });
}

template <class T, int Count>
__device__ void add_residual(Words (&chunks)[Count], const Words (*sides)[1]) {
#pragma unroll
  for (int i = 0; i < 4 * Count; ++i) {
    std::uint32_t& word = chunks[i / 4].at[i % 4];
    word = ptx::add_elements<T>(word, sides[i / 4][0].at[i % 4]);
  }
}

/// output = post(mid(result + bias) + residual)
template <class T>
struct OutputFinisher {
  static constexpr bool is_gradient = false;
  static constexpr int side_count = 1;
  MutableSignal output;
  Signal sides[side_count];  // The residual.
  Array bias;
  Activation mid;
  Activation post;
  bool activates = !mid.is_identity() || !post.is_identity();  // Tested for each slice.

  __host__ __device__ bool is_plain() const { return !activates; }
  __device__ static constexpr bool stores() { return true; }

  struct Row {
    __device__ void load(const OutputFinisher& /*finisher*/, int /*channel*/, bool /*exists*/) {}
    __device__ void end(const OutputFinisher& /*finisher*/, int /*channel*/, int /*stretch*/,
                        bool /*exists*/) {}

    template <bool Plain, int Count>
    __device__ void finish(const OutputFinisher& finisher, Words (&chunks)[Count],
                           const Words (*sides)[side_count],
                           const bool (& /*exist*/)[Count]) const {
      if (Plain || finisher.is_plain()) return add_residual<T>(chunks, sides);
      activate_chunks<T>(chunks, finisher.mid);
      add_residual<T>(chunks, sides);
      activate_chunks<T>(chunks, finisher.post);
    }
  };
};

/// With g the result times the activation's derivative: output = g * scale + addend. On the way it
/// sums g and g * (x - mean) over each stretch of each channel.
template <class T>
struct GradientFinisher {
  static constexpr bool is_gradient = true;
  static constexpr int side_count = 2;
  MutableSignal output;
  Signal sides[side_count];  // x, and the addend.
  const ChannelNorm* norm;
  Activation activation;
  bool wants_output;  // Otherwise `output` only lends its alignment.
  float2* sums;       // Optional: [channel][stretch].
  int stretches;

  __device__ bool stores() const { return wants_output; }
  __host__ __device__ static constexpr bool is_plain() { return true; }

  struct Row {
    Words norm = identity_norm();  // As loaded, so that nothing waits for it before `finish`.
    float sum = 0;
    float centred_sum = 0;

    __device__ void load(const GradientFinisher& finisher, int channel, bool exists) {
      // Only the words in use: ptxas would reuse a spare one's register, and so wait for the load.
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        ptx::load_global_if<4>(
            exists && finisher.norm != nullptr,
            reinterpret_cast<std::uintptr_t>(finisher.norm + channel) + sizeof(float) * i,
            norm.at[i]);
      }
    }

    template <bool Plain, int Count>
    __device__ void finish(const GradientFinisher& finisher, Words (&chunks)[Count],
                           const Words (*sides)[side_count], const bool (&exist)[Count]) {
      const Normalizer<T> normalize(norm);
      with_activation(finisher.activation, [&](auto function) {
#pragma unroll
        for (int c = 0; c < Count; ++c) {
          float chunk_sum = sum;
          float chunk_centred_sum = centred_sum;
          chunks[c] = make_chunk<T>([&](int i) {
            const float x = element_of<T>(sides[c][0], i);
            const float g = function.gradient(normalize(x), element_of<T>(chunks[c], i));
            chunk_sum += g;
            chunk_centred_sum = fmaf(g, x - normalize.mean, chunk_centred_sum);
            return fmaf(g, normalize.scale, element_of<T>(sides[c][1], i));
          });
          sum = exist[c] ? chunk_sum : sum;
          centred_sum = exist[c] ? chunk_centred_sum : centred_sum;
        }
      });
    }

    __device__ void end(const GradientFinisher& finisher, int channel, int stretch,
                        bool exists) const {
      if (finisher.sums == nullptr) return;
      const float2 total{sum_over_lanes<1, 8>(sum), sum_over_lanes<1, 8>(centred_sum)};
      if (exists && lane_index() % 8 == 0) {
        finisher.sums[std::int64_t{channel} * finisher.stretches + stretch] = total;
      }
    }
  };
};

}  // namespace atrous::cuda
