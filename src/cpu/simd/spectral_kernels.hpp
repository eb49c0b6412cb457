#pragma once

#include "cpu/microkernels.hpp"
#include "cpu/simd/tile_kernels.hpp"

// The spectral form's multiplications, and the measures that say whether it is accurate.
namespace atrous::cpu::ATROUS_ISA {

inline constexpr int spectral_tile_segments = 4;
inline constexpr int spectral_tile_groups = conv_tile_channels / 4;

/// Three real products make a complex one:
/// (a + ib)(c - id) = ac + bd + i((a + b)(c - d) - ac + bd)
template <int64_t channel_step, int64_t segment_step, int segments, int groups>
[[gnu::flatten, gnu::noinline]] void spectral_tile_of(const SpectralTile& tile) {
  Floats sums[segments][groups][input_parts] = {};
  const int64_t group_stride = tile.weight_group_stride;
  const float* weights = tile.weights;
  const float* upcoming = tile.upcoming;
  for (int64_t first = 0; first < tile.channels; first += lanes) {
    const float* input = tile.input + first / lanes * tile.input_group_stride;
    const int64_t left = tile.channels - first;
    const float* const end = input + (left < lanes ? left : lanes) * channel_step;
    for (; input != end; input += channel_step) {
      prefetch(upcoming, 0);
      upcoming += lanes;
      Floats parts[groups][input_parts];
#pragma GCC unroll 2
      for (int g = 0; g < groups; ++g) {
        parts[g][0] = in_register(load(weights + g * group_stride));
        parts[g][1] = in_register(load(weights + g * group_stride + lanes));
        parts[g][2] = parts[g][0] - parts[g][1];
      }
      weights += complex_parts * lanes;
#pragma GCC unroll 3
      for (int part = 0; part < input_parts; ++part) {
#pragma GCC unroll 4
        for (int s = 0; s < segments; ++s) {
          const Floats value = broadcast(input[s * segment_step + part * lanes]);
#pragma GCC unroll 2
          for (int g = 0; g < groups; ++g) {
            sums[s][g][part] = multiply_add(value, parts[g][part], sums[s][g][part]);
          }
        }
      }
    }
  }
  const bool accumulate = tile.accumulate;
#pragma GCC unroll 2
  for (int g = 0; g < groups; ++g) {
    float* const target = tile.sums + g * tile.sums_group_stride;
#pragma GCC unroll 4
    for (int s = 0; s < segments; ++s) {
      const auto [ac, bd, mixed] = sums[s][g];
      const Floats parts[complex_parts] = {ac + bd, mixed + (bd - ac)};
#pragma GCC unroll 2
      for (int part = 0; part < complex_parts; ++part) {
        float* const place = target + (s * complex_parts + part) * lanes;
        store(place, accumulate ? load(place) + parts[part] : parts[part]);
      }
    }
  }
}

/// Takes the smallest register tile that serves. The steps are the input's.
template <int64_t channel_step, int64_t segment_step, int segments = spectral_tile_segments,
          int groups = spectral_tile_groups>
inline void spectral_tile(const SpectralTile& tile) {
  if constexpr (segments > 1) {
    if (tile.segments < segments)
      return spectral_tile<channel_step, segment_step, segments - 1, groups>(tile);
  }
  if constexpr (groups > 1) {
    if (tile.output_groups < groups)
      return spectral_tile<channel_step, segment_step, segments, groups - 1>(tile);
  }
  spectral_tile_of<channel_step, segment_step, segments, groups>(tile);
}

[[gnu::flatten]] inline void add_magnitudes(const float* rows, int64_t row_stride,
                                            const float* gains, int64_t row_count,
                                            int64_t positions, float* totals) {
  for (int64_t t = 0; t < positions; t += lanes) {
    Floats total{};
    for (int64_t row = 0; row < row_count; ++row) {
      total =
          multiply_add(magnitude(load(rows + row * row_stride + t)), broadcast(gains[row]), total);
    }
    store(totals + t, load(totals + t) + total);
  }
}

/// Compares bits, whose order is that of the values, with NaNs last.
[[gnu::flatten]] inline Extremes extremes(const float* values, int64_t count) {
  Bits least = Bits{} + load<std::uint32_t>(values);
  Bits most = least;
  for (int64_t t = 0; t < count; t += lanes) {
    const Bits bits = first_lanes(count - t) ? load<Bits>(values + t) : most;
    least = bits < least ? bits : least;
    most = bits > most ? bits : most;
  }
  for (int lane = 1; lane < lanes; ++lane) {
    if (least[lane] < least[0]) least[0] = least[lane];
    if (most[lane] > most[0]) most[0] = most[lane];
  }
  return {((Floats)least)[0], ((Floats)most)[0]};
}

}  // namespace atrous::cpu::ATROUS_ISA
