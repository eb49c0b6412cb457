// What the convolution kernel does with its results. See epilogue.cuh. A chunk that lies outside
// the tensor arrives as zeros, and so does an absent side.
#pragma once

#include "cuda/common/element.cuh"

namespace atrous::cuda {

template <class T, int Count>
__device__ void activate_chunks(Words (&chunks)[Count], float slope) {
  if (slope == 1) return;
#pragma unroll
  for (Words& chunk : chunks) {
    chunk = make_chunk<T>([&](int i) {
      const float value = element_of<T>(chunk, i);
      // ReLU maps -infinity to 0, which a product would not.
      return leaky(slope == 0 ? ptx::relu(value) : value, slope);
    });
  }
}

/// output = post(mid(result + bias) + residual)
template <class T>
struct OutputFinisher {
  static constexpr bool is_gradient = false;
  static constexpr int side_count = 1;
  MutableSignal output;
  Signal sides[side_count];  // The residual.
  const float* biases;       // Padded to whole tiles.
  float mid_slope;
  float post_slope;

  bool is_usual() const { return mid_slope == 1 && post_slope == 1; }
  __device__ static constexpr bool stores() { return true; }
  __device__ float bias_of(int channel) const { return biases[channel]; }

  struct Row {
    __device__ Row(const OutputFinisher& /*finisher*/, int /*channel*/) {}
    __device__ void end(const OutputFinisher& /*finisher*/, int /*channel*/, int /*stretch*/,
                        bool /*exists*/) {}

    template <bool Usual, int Count>
    __device__ void finish(const OutputFinisher& finisher, Words (&chunks)[Count],
                           const Words (&sides)[Count][side_count]) const {
      if constexpr (!Usual) activate_chunks<T>(chunks, finisher.mid_slope);
#pragma unroll
      for (int i = 0; i < 4 * Count; ++i) {
        std::uint32_t& word = chunks[i / 4].at[i % 4];
        word = ptx::add_elements<T>(word, sides[i / 4][0].at[i % 4]);
      }
      if constexpr (!Usual) activate_chunks<T>(chunks, finisher.post_slope);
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
  float slope;
  bool wants_output;  // Otherwise `output` only lends its alignment.
  float2* sums;       // Optional: [channel][stretch].
  int stretches;

  static bool is_usual() { return true; }
  __device__ bool stores() const { return wants_output; }
  __device__ static float bias_of(int /*channel*/) { return 0; }

  struct Row {
    Normalizer<T> normalize;
    float sum = 0;
    float centred_sum = 0;

    __device__ Row(const GradientFinisher& finisher, int channel) {
      normalize = finisher.norm == nullptr
                      ? Normalizer<T>()
                      : Normalizer<T>(*reinterpret_cast<const Words*>(finisher.norm + channel));
    }

    template <bool Usual, int Count>
    __device__ void finish(const GradientFinisher& finisher, Words (&chunks)[Count],
                           const Words (&sides)[Count][side_count]) {
      const auto finish_with = [&](auto mask) {
#pragma unroll
        for (int c = 0; c < Count; ++c) {
          chunks[c] = make_chunk<T>([&](int i) {
            const float x = element_of<T>(sides[c][0], i);
            const float g = mask(normalize(x), element_of<T>(chunks[c], i));
            sum += g;
            centred_sum = fmaf(g, x - normalize.mean, centred_sum);
            return fmaf(g, normalize.scale, element_of<T>(sides[c][1], i));
          });
        }
      };
      if (finisher.slope == 0) {
        finish_with([](float z, float g) { return relu_gradient(z, g); });
      } else {
        finish_with([&](float z, float g) { return leaky_gradient(z, g, finisher.slope); });
      }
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
