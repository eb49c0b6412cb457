#pragma once

#include "cpu/microkernels.hpp"
#include "cpu/simd/vector.hpp"

// The multiplications. Each kernel keeps a tile of sums in registers and adds outer products to it.
namespace atrous::cpu::ATROUS_ISA {

// Tiles that keep the multiply-add units busy, and spill neither sums nor, in `weight_tile`, a
// pointer for each step.
#if ATROUS_VECTOR_BYTES == 64
inline constexpr int conv_tile_channels = 8;
inline constexpr int conv_tile_vectors = 3;
inline constexpr int weight_tile_steps = 8;
#elif defined(__aarch64__)
inline constexpr int conv_tile_channels = 8;
inline constexpr int conv_tile_vectors = 2;
inline constexpr int weight_tile_steps = 8;
#else
inline constexpr int conv_tile_channels = 4;
inline constexpr int conv_tile_vectors = 3;
inline constexpr int weight_tile_steps = 6;
#endif

inline constexpr int panel_vectors = 2;
inline constexpr int64_t panel_channels = panel_vectors * lanes;

/// Every loop is unrolled, so that the compiler can give each sum a register.
template <int rows, int vectors>
class RegisterTile {
 public:
  /// sums[row][i] += scalar_of(row) * columns[i]
  template <class ScalarOf>
  void add_outer_product(const ScalarOf& scalar_of, const float* columns) {
    Floats loaded[vectors];
#pragma GCC unroll 4
    for (int i = 0; i < vectors; ++i) loaded[i] = load(columns + i * lanes);
#pragma GCC unroll 16
    for (int row = 0; row < rows; ++row) {
      const Floats scalar = broadcast(scalar_of(row));
#pragma GCC unroll 4
      for (int i = 0; i < vectors; ++i) {
        sums_[row][i] = multiply_add(scalar, loaded[i], sums_[row][i]);
      }
    }
  }

  /// Adding a finished tile to the total loses less than continuing from the total would.
  template <bool accumulate>
  void write(float* target, int64_t row_stride) const {
#pragma GCC unroll 16
    for (int row = 0; row < rows; ++row) {
#pragma GCC unroll 4
      for (int i = 0; i < vectors; ++i) {
        float* const place = target + row * row_stride + i * lanes;
        store(place, accumulate ? load(place) + sums_[row][i] : sums_[row][i]);
      }
    }
  }

 private:
  Floats sums_[rows][vectors] = {};
};

template <int vectors = conv_tile_vectors>
[[gnu::flatten]] inline void conv_tile(const ConvTile& tile) {
  if constexpr (vectors > 1) {
    if (tile.positions <= (vectors - 1) * lanes) return conv_tile<vectors - 1>(tile);
  }
  RegisterTile<conv_tile_channels, vectors> sums;
  const float* weights = tile.weights;
#pragma GCC unroll 2
  for (int64_t step = 0; step < tile.steps; ++step, weights += conv_tile_channels) {
    sums.add_outer_product([=](int row) { return weights[row]; }, tile.input + tile.offsets[step]);
  }
  if (tile.accumulate) {
    sums.template write<true>(tile.sums, tile.sums_stride);
  } else {
    sums.template write<false>(tile.sums, tile.sums_stride);
  }
}

template <int vectors = panel_vectors>
[[gnu::flatten]] inline void weight_tile(const WeightTile& tile) {
  if constexpr (vectors > 1) {
    if (tile.channels <= (vectors - 1) * lanes) return weight_tile<vectors - 1>(tile);
  }
  const float* inputs[weight_tile_steps];
#pragma GCC unroll 16
  for (int row = 0; row < weight_tile_steps; ++row) inputs[row] = tile.input + tile.offsets[row];
  RegisterTile<weight_tile_steps, vectors> sums;
#pragma GCC unroll 2
  for (int64_t t = 0; t < tile.positions; ++t) {
    sums.add_outer_product([&](int row) { return inputs[row][t]; },
                           tile.panel + t * panel_channels);
  }
  sums.template write<true>(tile.sums, panel_channels);
}

[[gnu::flatten]] inline void transpose(const float* rows, int64_t row_stride, int64_t channels,
                                       int64_t positions, float* panel) {
  for (int64_t channel = 0; channel < channels; channel += lanes) {
    for (int64_t t = 0; t < positions; t += lanes) {
      Floats square[lanes];
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) square[i] = load(rows + (channel + i) * row_stride + t);
      transpose_square(square);
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) store(panel + (t + i) * panel_channels + channel, square[i]);
    }
  }
}

inline double spin(int64_t rounds) {
  // Volatile, so that the compiler can neither fold, merge nor drop the chains.
  volatile float opaque = 0.5F;
  const Floats half = broadcast(opaque);
  constexpr int chain_count = conv_tile_channels * conv_tile_vectors;
  Floats chains[chain_count];
#pragma GCC unroll 24
  for (Floats& chain : chains) chain = broadcast(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Floats& chain : chains) chain = multiply_add(chain, half, half);
  }
  Floats total{};
#pragma GCC unroll 24
  for (Floats& chain : chains) total += chain;
  opaque = static_cast<float>(add_lanes(total));
  return 2.0 * lanes * chain_count * static_cast<double>(rounds);
}

}  // namespace atrous::cpu::ATROUS_ISA
