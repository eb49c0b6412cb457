#pragma once

#include "cpu/simd/patch_access.hpp"

// The dot form's multiplications. Vectors run along a filter, as the caller stores it.
namespace atrous::cpu::ATROUS_ISA {

inline constexpr int dot_tile_channels = 4;
inline constexpr int dot_tile_positions = ATROUS_VECTOR_BYTES == 64 ? 6 : 2;

/// Lane i of the result, for i below 4, is the sum of the lanes of vector i.
inline Floats add_lanes_of_four(const Floats (&vectors)[4]) {
  return fold_from<4>(fold<2>(fold<1>(vectors[0], vectors[1]), fold<1>(vectors[2], vectors[3])));
}

template <DataType type, int positions>
[[gnu::flatten, gnu::noinline]] void dot_columns(const DotTile& tile, int64_t first) {
  constexpr int64_t element_bytes = Place<type, false>::element_bytes;
  const int64_t row_bytes = tile.steps * element_bytes;
  const char* rows[dot_tile_channels];
#pragma GCC unroll 4
  for (int row = 0; row < dot_tile_channels; ++row) {
    rows[row] =
        static_cast<const char*>(tile.weights.data) + (row < tile.rows ? row : 0) * row_bytes;
  }
  const int64_t stride = tile.column_stride;
  const float* const columns = tile.columns + first * stride;
  // Each call fetches its share of the next rows, so that memory is busy throughout.
  int64_t upcoming = dot_tile_channels * row_bytes * (tile.positions + first) / tile.positions;
  const int64_t pace = (positions * lanes * element_bytes + tile.positions - 1) / tile.positions;
  Floats sums[positions][dot_tile_channels] = {};
  for_each_place_of<type>({type, 1, tile.steps}, [&](auto place) {
    Floats weights[dot_tile_channels];
#pragma GCC unroll 4
    for (int row = 0; row < dot_tile_channels; ++row) {
      weights[row] = place.read({rows[row], 0});
      prefetch(rows[0], upcoming);
      upcoming += pace;
    }
#pragma GCC unroll 8
    for (int t = 0; t < positions; ++t) {
      const Floats column = in_register(load(columns + t * stride + place.position));
#pragma GCC unroll 4
      for (int row = 0; row < dot_tile_channels; ++row) {
        sums[t][row] = multiply_add(weights[row], column, sums[t][row]);
      }
    }
  });
#pragma GCC unroll 8
  for (int t = 0; t < positions; ++t) {
    const Floats totals = add_lanes_of_four(sums[t]);
#pragma GCC unroll 4
    for (int row = 0; row < dot_tile_channels; ++row) {
      tile.sums[row * tile.positions + first + t] = totals[row];
    }
  }
}

/// Takes as many positions at a time as the registers hold, then the rest in smaller groups.
template <DataType type, int positions = dot_tile_positions>
inline void dot_tile_of(const DotTile& tile, int64_t first = 0) {
  for (; tile.positions - first >= positions; first += positions) {
    dot_columns<type, positions>(tile, first);
  }
  if constexpr (positions > 1) dot_tile_of<type, positions == 2 ? 1 : positions - 2>(tile, first);
}

inline void dot_tile(const DotTile& tile) {
  switch (tile.weights.type) {
    case DataType::f32:
      return dot_tile_of<DataType::f32>(tile);
    case DataType::f16:
      return dot_tile_of<DataType::f16>(tile);
    case DataType::bf16:
      return dot_tile_of<DataType::bf16>(tile);
  }
}

}  // namespace atrous::cpu::ATROUS_ISA
