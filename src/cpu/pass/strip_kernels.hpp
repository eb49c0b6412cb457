#pragma once

#include <cstdint>

#include "cpu/microkernels.hpp"
#include "pass_terms.hpp"

// What the passes need from an instruction set. As in microkernels.hpp, nothing here has a member
// function or a constructor.
namespace atrous::cpu {

/// The same positions of neighbouring channels, as floats in the cache. Kernels work on whole
/// vectors, so each row is followed by a spare one.
struct Strip {
  float* data;
  std::int64_t pitch;
  std::int64_t rows;
  std::int64_t length;
};

/// Of some values: their mean, and the sum of their squared distances from it.
struct Scatter {
  double mean;
  double squares;
};

/// sums[t] = bias + the sum over taps j of weights[j] * input[offsets[j] + t]
struct Taps {
  const float* weights;
  const std::int64_t* offsets;
  std::int64_t count;
  float bias;
};

/// `terms` has an entry for each row.
struct StripKernels {
  void (*read)(DataType type, Patch source, Strip strip);
  void (*write)(DataType type, Strip strip, MutablePatch target);

  /// Reads `terms` only for a kind that has weights.
  void (*activate)(Activation activation, const pass::Terms* terms, Strip strip);
  void (*normalize)(const pass::Terms* terms, Strip strip);
  void (*normalize_positions)(const pass::Moments* moments, Strip strip);
  /// The operand has the strip's pitch.
  void (*add)(const float* operand, Strip strip);
  void (*multiply)(const float* operand, Strip strip);

  /// phases[r, t] = row[t * phases.rows + r], as far as the row's `length`.
  void (*split_phases)(const float* row, std::int64_t length, Strip phases);
  /// The reverse. The row has room for all the phases' pitches.
  void (*merge_phases)(Strip phases, float* row);
  void (*filter_row)(const Taps& taps, const float* input, std::int64_t length, float* sums);

  void (*measure_rows)(Strip strip, Scatter* scatters, std::int64_t stride);
  void (*measure_positions)(Strip strip, float eps, pass::Moments* moments);
  void (*softmax)(bool is_log, Strip strip);
};

extern const StripKernels portable_strip_kernels;
extern const StripKernels avx2_strip_kernels;
extern const StripKernels avx512_strip_kernels;

}  // namespace atrous::cpu
