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

inline constexpr int64_t word_bytes = 4;

/// How to multiply words that are floats.
struct FloatWords {
  static constexpr int64_t values = 1;

  static Floats repeat(const char* word) { return broadcast(load<float>(word)); }
  static Floats add_product(Floats a, Floats b, Floats sum) { return multiply_add(a, b, sum); }
};

/// Every loop is unrolled, so that the compiler can give each sum a register.
template <class Words, int rows, int vectors>
class RegisterTile {
 public:
  /// sums[row][i] += repeated(row) * columns[i]
  template <class Repeated>
  void add_outer_product(const Repeated& repeated, const float* columns) {
    Floats loaded[vectors];
#pragma GCC unroll 4
    for (int i = 0; i < vectors; ++i) loaded[i] = load(columns + i * lanes);
#pragma GCC unroll 16
    for (int row = 0; row < rows; ++row) {
      const Floats word = repeated(row);
#pragma GCC unroll 4
      for (int i = 0; i < vectors; ++i) {
        sums_[row][i] = Words::add_product(word, loaded[i], sums_[row][i]);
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

template <class Words, int rows, int vectors>
[[gnu::flatten, gnu::noinline]] void conv_tile_of(const ConvTile& tile) {
  const char* weights[rows];
#pragma GCC unroll 16
  for (int row = 0; row < rows; ++row) {
    weights[row] = static_cast<const char*>(tile.weights) + tile.row_offsets[row] * word_bytes;
  }
  RegisterTile<Words, rows, vectors> sums;
  const float* const input = tile.input;
  const void* const upcoming = tile.upcoming;
  const Step* const end = tile.steps + tile.step_count;
#pragma GCC unroll 2
  for (const Step* step = tile.steps; step != end; ++step) {
    prefetch(upcoming, step->upcoming);
    const int64_t word = step->weight;
    sums.add_outer_product([&](int row) { return Words::repeat(weights[row] + word * word_bytes); },
                           input + step->input);
  }
  if (tile.accumulate) {
    sums.template write<true>(tile.sums, tile.sums_stride);
  } else {
    sums.template write<false>(tile.sums, tile.sums_stride);
  }
}

/// Takes the smallest register tile that serves.
template <class Words, int rows = conv_tile_channels, int vectors = conv_tile_vectors>
inline void conv_tile(const ConvTile& tile) {
  if constexpr (rows > 2) {
    if (tile.rows <= 2) return conv_tile<Words, 2, vectors>(tile);
  }
  if constexpr (vectors > 1) {
    if (tile.positions <= (vectors - 1) * lanes) return conv_tile<Words, rows, vectors - 1>(tile);
  }
  conv_tile_of<Words, rows, vectors>(tile);
}

template <class Words, int vectors = panel_vectors>
[[gnu::flatten]] inline void weight_tile(const WeightTile& tile) {
  if constexpr (vectors > 1) {
    if (tile.channels <= (vectors - 1) * lanes) return weight_tile<Words, vectors - 1>(tile);
  }
  const char* inputs[weight_tile_steps];
#pragma GCC unroll 16
  for (int row = 0; row < weight_tile_steps; ++row) {
    inputs[row] =
        static_cast<const char*>(tile.input) + tile.offsets[row] * (word_bytes / Words::values);
  }
  RegisterTile<Words, weight_tile_steps, vectors> sums;
  const int64_t words = tile.positions / Words::values;
#pragma GCC unroll 2
  for (int64_t t = 0; t < words; ++t) {
    sums.add_outer_product([&](int row) { return Words::repeat(inputs[row] + t * word_bytes); },
                           tile.panel + t * panel_channels);
  }
  if constexpr (Words::values == 2) {
    if (tile.positions % 2 == 1) {
      sums.add_outer_product(
          [&](int row) { return Words::repeat_first(inputs[row] + words * word_bytes); },
          tile.panel + words * panel_channels);
    }
  }
  sums.template write<true>(tile.sums, panel_channels);
}

template <class RowAt>
inline void transpose_rows(const Transposition job, const RowAt& row_at) {
  for (int64_t row = 0; row < job.rows; row += lanes) {
    for (int64_t column = 0; column < job.columns; column += lanes) {
      Floats square[lanes];
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) square[i] = load(job.source + row_at(row + i) + column);
      transpose_square(square);
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) {
        store(job.target + (column + i) * job.target_stride + row, square[i]);
      }
    }
  }
}

[[gnu::flatten]] inline void transpose(const Transposition& job) {
  if (const std::int32_t* const offsets = job.row_offsets) {
    return transpose_rows(job, [=](int64_t row) { return offsets[row]; });
  }
  transpose_rows(job, [stride = job.source_stride](int64_t row) { return row * stride; });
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
