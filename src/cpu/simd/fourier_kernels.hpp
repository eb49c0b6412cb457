#pragma once

#include "cpu/microkernels.hpp"
#include "cpu/simd/vector.hpp"

// Fast Fourier transforms, each lane on its own.
//
// N real values are a polynomial modulo z^N + 1. With value n + N/2 as the imaginary part of value
// n, that is a complex one modulo z^(N/2) - i. A butterfly splits a polynomial modulo z^2m - r^2
// into its remainders modulo z^m - r and z^m + r, until only constants are left. The splits form a
// binary tree, whose node j has the children 2j and 2j + 1, and r as its root. The way back doubles
// the values at each level.
namespace atrous::cpu::ATROUS_ISA {

struct Complex {
  Floats real;
  Floats imaginary;
};

inline Complex times(Complex value, FourierNode::Factor factor) {
  const Floats real = broadcast(factor.real);
  const Floats imaginary = broadcast(factor.imaginary);
  return {multiply_add(value.real, real, -(value.imaginary * imaginary)),
          multiply_add(value.real, imaginary, value.imaginary * real)};
}

/// Replaces them by their sum and their difference.
inline void mix(Complex& low, Complex& high) {
  const Complex difference{low.real - high.real, low.imaginary - high.imaginary};
  low = {low.real + high.real, low.imaginary + high.imaginary};
  high = difference;
}

enum class Direction : std::uint8_t { forward, back };

/// The subtree at `node`, on values in registers.
template <Direction direction, int count>
inline void butterflies(Complex* values, const FourierNode* tree, int64_t node) {
  if constexpr (count > 1) {
    constexpr int half = count / 2;
    const FourierNode& here = tree[node];
    if constexpr (direction == Direction::forward) {
#pragma GCC unroll 4
      for (int i = 0; i < half; ++i) {
        values[half + i] = times(values[half + i], here.root);
        mix(values[i], values[half + i]);
      }
    }
    butterflies<direction, half>(values, tree, 2 * node);
    butterflies<direction, half>(values + half, tree, 2 * node + 1);
    if constexpr (direction == Direction::back) {
#pragma GCC unroll 4
      for (int i = 0; i < half; ++i) {
        mix(values[i], values[half + i]);
        values[half + i] = times(values[half + i], here.reciprocal);
      }
    }
  }
}

/// Complex vectors in memory.
template <class Float>
struct Sequence {
  Float* data;
  int64_t stride;
  int64_t to_imaginary;
  bool has_sums = false;
};

/// The subtrees of `radix` leaves below the tree's level of `nodes` nodes, over `count` values.
template <Direction direction, int radix>
[[gnu::flatten, gnu::noinline]] void run_levels(const FourierNode* tree, int64_t count,
                                                int64_t nodes, const Sequence<const float>& from,
                                                const Sequence<float>& to) {
  const Sequence<const float> source = from;
  const Sequence<float> target = to;
  const int64_t spacing = (count >> __builtin_ctzll(nodes)) / radix;
  for (int64_t node = 0; node < nodes; ++node) {
    for (int64_t first = node * spacing * radix, end = first + spacing; first < end; ++first) {
      Complex values[radix];
      const float* read = source.data + first * source.stride;
#pragma GCC unroll 8
      for (int i = 0; i < radix; ++i) {
        if (i > 0) read += spacing * source.stride;
        values[i] = {load(read), load(read + source.to_imaginary)};
      }
      butterflies<direction, radix>(values, tree, nodes + node);
      float* write = target.data + first * target.stride;
#pragma GCC unroll 8
      for (int i = 0; i < radix; ++i) {
        if (i > 0) write += spacing * target.stride;
        store(write, values[i].real);
        store(write + target.to_imaginary, values[i].imaginary);
        if (direction == Direction::forward && target.has_sums) {
          store(write + 2 * lanes, values[i].real + values[i].imaginary);
        }
      }
    }
  }
}

/// Takes two or three levels of the tree for each trip through memory.
template <Direction direction>
inline void transform(const Fourier& fourier, Sequence<const float> source,
                      const Sequence<float>& target) {
  alignas(Floats) float between[max_fourier_length * lanes];
  const Sequence<float> midway{between, complex_parts * lanes, lanes};
  const int64_t count = fourier.length / 2;
  for (int64_t left = count; left > 1;) {
    const int64_t radix = left == 4 || left == 16 ? 4 : 8;
    const int64_t nodes = direction == Direction::forward ? count / left : left / radix;
    left /= radix;
    const auto run = radix == 4 ? run_levels<direction, 4> : run_levels<direction, 8>;
    run(fourier.tree, count, nodes, source, left == 1 ? target : midway);
    source = {between, midway.stride, midway.to_imaginary};
  }
}

inline void transform_input(const Fourier& fourier, const float* values, float* spectrum) {
  transform<Direction::forward>(
      fourier, {values, fourier.value_stride, fourier.length / 2 * fourier.value_stride},
      {spectrum, fourier.frequency_stride, lanes, true});
}

inline float transform_filter(const Fourier& fourier, const float* values, int64_t taps,
                              float* spectrum) {
  alignas(Floats) float padded[max_fourier_length * lanes];
  const float scale = 2 / static_cast<float>(fourier.length);
  Floats gains{};
  for (int64_t tap = 0; tap < fourier.length; ++tap) {
    const Floats weights = tap < taps ? load(values + tap * fourier.value_stride) : Floats{};
    if (tap < taps) gains += magnitude(weights);
    store(padded + tap * lanes, weights * scale);
  }
  transform<Direction::forward>(fourier, {padded, lanes, fourier.length / 2 * lanes},
                                {spectrum, fourier.frequency_stride, lanes});
  return fold_from<1>(gains)[0];
}

inline void transform_back(const Fourier& fourier, const float* spectrum, float* values) {
  transform<Direction::back>(
      fourier, {spectrum, fourier.frequency_stride, lanes},
      {values, fourier.value_stride, fourier.length / 2 * fourier.value_stride});
}

}  // namespace atrous::cpu::ATROUS_ISA
