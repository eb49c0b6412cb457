#pragma once

#include <type_traits>

#include "cpu/pass/strip_kernels.hpp"
#include "cpu/pass/vector_math.hpp"
#include "cpu/simd/patch_access.hpp"

namespace atrous::cpu::ATROUS_ISA {
namespace {

inline void read_strip(DataType type, Patch source, Strip strip) {
  for_each_place({type, strip.rows, strip.length}, [=](auto place) {
    store(strip.data + place.index(strip.pitch), place.read(source));
  });
}

inline void write_strip(DataType type, Strip strip, MutablePatch target) {
  for_each_place({type, strip.rows, strip.length}, [=](auto place) {
    place.write(target, load(strip.data + place.index(strip.pitch)));
  });
}

/// Replaces each vector of a row by change(vector, its offset in the strip).
template <class Change>
[[gnu::always_inline]] inline void change_row(Strip strip, int64_t row, Change change) {
  const int64_t first = row * strip.pitch;
  const int64_t end = first + strip.length;
  const auto changed = [&](int64_t offset) { return change(load(strip.data + offset), offset); };
  // One vector's chain of operations is too long for the processor to overlap with the next ones'.
  constexpr int64_t together = 3;
  int64_t offset = first;
  for (; offset + (together - 1) * lanes < end; offset += together * lanes) {
    Floats results[together];
#pragma GCC unroll 4
    for (int64_t i = 0; i < together; ++i) results[i] = changed(offset + i * lanes);
#pragma GCC unroll 4
    for (int64_t i = 0; i < together; ++i) store(strip.data + offset + i * lanes, results[i]);
  }
  for (; offset < end; offset += lanes) store(strip.data + offset, changed(offset));
}

[[gnu::flatten]] inline void activate_strip(Activation activation, const pass::Terms* terms,
                                            Strip strip) {
  for (int64_t row = 0; row < strip.rows; ++row) {
    const pass::Terms own = pass::has_weights(activation.kind) ? terms[row] : pass::Terms{};
    pass::with_definition<VectorMath>(activation, own.scale, own.shift, [=](auto function) {
      change_row(strip, row, [=](Floats x, int64_t) { return function.value(x); });
    });
  }
}

inline void normalize_strip(const pass::Terms* terms, Strip strip) {
  for (int64_t row = 0; row < strip.rows; ++row) {
    change_row(strip, row, [own = terms[row]](Floats x, int64_t) {
      return multiply_add(x - own.mean, broadcast(own.scale), broadcast(own.shift));
    });
  }
}

template <int first, int... lane>
inline Floats every_second(Floats low, Floats high, std::integer_sequence<int, lane...> /*lanes*/) {
  return shuffle<(first + 2 * lane)...>(low, high);
}

inline void normalize_positions(const pass::Moments* moments, Strip strip) {
  for (int64_t t = 0; t < strip.length; t += lanes) {
    pass::Moments last[lanes];
    const pass::Moments* source = moments + t;
    if (t + lanes > strip.length) {
      for (int64_t i = 0; i < lanes; ++i) last[i] = source[t + i < strip.length ? i : 0];
      source = last;
    }
    const Floats low = load(source);
    const Floats high = load(source + lanes / 2);
    const Floats mean = every_second<0>(low, high, EachLane{});
    const Floats inv_std = every_second<1>(low, high, EachLane{});
    for (int64_t row = 0; row < strip.rows; ++row) {
      float* const values = strip.data + row * strip.pitch + t;
      store(values, (load(values) - mean) * inv_std);
    }
  }
}

template <bool multiplies>
inline void combine_strip(const float* operand, Strip strip) {
  for (int64_t row = 0; row < strip.rows; ++row) {
    change_row(strip, row, [=](Floats x, int64_t offset) {
      return multiplies ? x * load(operand + offset) : x + load(operand + offset);
    });
  }
}

/// The compiler has short shuffles for a few phases. Returns whether there are so few.
template <bool splits, int64_t count = 2>
inline bool move_few_phases(std::conditional_t<splits, const float, float>* __restrict row,
                            Strip phases) {
  if constexpr (count <= 4) {
    if (phases.rows != count) return move_few_phases<splits, count + 1>(row, phases);
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (int64_t t = 0; t < phases.length; ++t) {
      for (int64_t phase = 0; phase < count; ++phase) {
        float& in_phase = phases.data[phase * phases.pitch + t];
        if constexpr (splits) {
          in_phase = row[t * count + phase];
        } else {
          row[t * count + phase] = in_phase;
        }
      }
    }
  }
  return count <= 4;
}

/// Transposes squares whose rows overlap in `row`, where there are fewer phases than lanes.
inline void split_phases(const float* row, int64_t length, Strip phases) {
  if (move_few_phases<true>(row, phases)) return;
  for (int64_t t = 0; t < phases.length; t += lanes) {
    for (int64_t first = 0; first < phases.rows; first += lanes) {
      Floats square[lanes];
      for (int64_t i = 0; i < lanes; ++i) {
        const int64_t offset = (t + i) * phases.rows + first;
        square[i] = offset < length ? load(row + offset) : Floats{};
      }
      transpose_square(square);
      for (int64_t i = 0; i < lanes && first + i < phases.rows; ++i) {
        store(phases.data + (first + i) * phases.pitch + t, square[i]);
      }
    }
  }
}

/// The last phases go first, so that what their vectors spill is overwritten.
inline void merge_phases(Strip phases, float* row) {
  if (move_few_phases<false>(row, phases)) return;
  for (int64_t t = 0; t < phases.length; t += lanes) {
    for (int64_t first = (phases.rows - 1) & -lanes; first >= 0; first -= lanes) {
      Floats square[lanes];
      for (int64_t i = 0; i < lanes; ++i) {
        const bool exists = first + i < phases.rows;
        square[i] = exists ? load(phases.data + (first + i) * phases.pitch + t) : Floats{};
      }
      transpose_square(square);
      for (int64_t i = 0; i < lanes; ++i) store(row + (t + i) * phases.rows + first, square[i]);
    }
  }
}

template <int64_t vectors>
inline void filter_vectors(const Taps& taps, const float* input, float* sums) {
  Floats totals[vectors];
  for (Floats& total : totals) total = broadcast(taps.bias);
  for (int64_t tap = 0; tap < taps.count; ++tap) {
    const Floats weight = broadcast(taps.weights[tap]);
    const float* const values = input + taps.offsets[tap];
    for (int64_t i = 0; i < vectors; ++i) {
      totals[i] = multiply_add(weight, load(values + i * lanes), totals[i]);
    }
  }
  for (int64_t i = 0; i < vectors; ++i) store(sums + i * lanes, totals[i]);
}

inline void filter_row(const Taps& taps, const float* input, int64_t length, float* sums) {
  constexpr int64_t vectors = 8;
  int64_t t = 0;
  for (; t + vectors * lanes <= length; t += vectors * lanes) {
    filter_vectors<vectors>(taps, input + t, sums + t);
  }
  for (; t < length; t += lanes) filter_vectors<1>(taps, input + t, sums + t);
}

/// The sums of x - pivot and of its square.
inline SumPair sums_about(float pivot, const float* row, int64_t length) {
  constexpr int64_t chains = 4;
  Floats sums[chains]{};
  Floats squares[chains]{};
  const auto add = [&](int64_t chain, Floats distance) {
    sums[chain] += distance;
    squares[chain] = multiply_add(distance, distance, squares[chain]);
  };
  int64_t t = 0;
  for (; t + chains * lanes <= length; t += chains * lanes) {
    for (int64_t chain = 0; chain < chains; ++chain) {
      add(chain, load(row + t + chain * lanes) - pivot);
    }
  }
  for (; t < length; t += lanes) add(0, first_lanes(length - t) ? load(row + t) - pivot : Floats{});
  return {add_lanes(sums[0] + sums[1] + (sums[2] + sums[3])),
          add_lanes(squares[0] + squares[1] + (squares[2] + squares[3]))};
}

/// Sums about a rough mean do not cancel when |mean| >> std.
inline void measure_rows(Strip strip, Scatter* scatters, int64_t stride) {
  const auto count = static_cast<double>(strip.length);
  for (int64_t row = 0; row < strip.rows; ++row) {
    const float* const values = strip.data + row * strip.pitch;
    const auto pivot = static_cast<float>(sums_about(0, values, strip.length).first / count);
    const SumPair sums = sums_about(pivot, values, strip.length);
    const double offset = sums.first / count;
    scatters[row * stride] = {pivot + offset, sums.second - sums.first * offset};
  }
}

/// The sum over the rows of term(address of the row's vector at t), in blocks to limit its error.
template <class Term>
inline Floats sum_column(Strip strip, int64_t t, Term term) {
  constexpr int64_t block = 32;
  Floats total{};
  for (int64_t first = 0; first < strip.rows; first += block) {
    Floats sum{};
    for (int64_t row = first; row < first + block && row < strip.rows; ++row) {
      sum += term(strip.data + row * strip.pitch + t);
    }
    total += sum;
  }
  return total;
}

inline void measure_positions(Strip strip, float eps, pass::Moments* moments) {
  const auto count = static_cast<float>(strip.rows);
  for (int64_t t = 0; t < strip.length; t += lanes) {
    const auto average = [&](auto term) {
      return sum_column(strip, t, [=](const float* x) { return term(load(x)); }) / count;
    };
    const Floats pivot = average([](Floats x) { return x; });
    const Floats offset = average([=](Floats x) { return x - pivot; });
    const Floats variance = average([=](Floats x) {
      const Floats distance = x - pivot - offset;
      return distance * distance;
    });
    for (int64_t lane = 0; lane < lanes && t + lane < strip.length; ++lane) {
      moments[t + lane] = {pivot[lane] + offset[lane], 1 / __builtin_sqrtf(variance[lane] + eps)};
    }
  }
}

inline void softmax_strip(bool is_log, Strip strip) {
  for (int64_t t = 0; t < strip.length; t += lanes) {
    Floats largest = load(strip.data + t);
    for (int64_t row = 1; row < strip.rows; ++row) {
      const Floats x = load(strip.data + row * strip.pitch + t);
      largest = x > largest ? x : largest;
    }
    const Floats total = sum_column(strip, t, [=](float* x) {
      const Floats distance = load(x) - largest;
      const Floats power = VectorMath::exp(distance);
      store(x, is_log ? distance : power);
      return power;
    });
    Floats scale = 1 / total;
    for (int lane = 0; is_log && lane < lanes; ++lane) scale[lane] = __builtin_logf(total[lane]);
    for (int64_t row = 0; row < strip.rows; ++row) {
      float* const x = strip.data + row * strip.pitch + t;
      store(x, is_log ? load(x) - scale : load(x) * scale);
    }
  }
}

inline constexpr StripKernels strip_kernels{
    .read = read_strip,
    .write = write_strip,
    .activate = activate_strip,
    .normalize = normalize_strip,
    .normalize_positions = normalize_positions,
    .add = combine_strip<false>,
    .multiply = combine_strip<true>,
    .split_phases = split_phases,
    .merge_phases = merge_phases,
    .filter_row = filter_row,
    .measure_rows = measure_rows,
    .measure_positions = measure_positions,
    .softmax = softmax_strip,
};

}  // namespace
}  // namespace atrous::cpu::ATROUS_ISA
