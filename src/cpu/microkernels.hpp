#pragma once

#include <cstdint>

#include "activation.hpp"
#include "atrous/views.hpp"

// What the drivers need from an instruction set. The code behind it is compiled with that set's
// flags, so it must call no inline function that other files use too: the linker would keep one
// copy for all. Hence nothing here has a member function or a constructor.
namespace atrous::cpu {

/// Part of one channel of a tensor: the same positions of consecutive samples. Null means absent.
template <class Void>
struct BasicPatch {
  Void* data;
  std::int64_t row_stride;
};
using Patch = BasicPatch<const void>;
using MutablePatch = BasicPatch<void>;

struct PatchShape {
  DataType type;
  std::int64_t rows;
  std::int64_t length;
};

struct SumPair {
  double first;
  double second;
};

/// pre(norm(x)) of one channel.
struct Prologue {
  ChannelNorm norm;
  Activation activation;
};

/// The same patch of consecutive channels, and what they pass through.
struct ChannelPatches {
  Patch first;
  std::int64_t channels;
  std::int64_t channel_stride;
  const ChannelNorm* norms;  ///< Optional.
  Activation activation;
};

/// For each channel, adjacent rows of floats, each with zeros before and after the patch's row.
struct PaddedRows {
  float* data;  ///< Up to a vector past a channel's last row is overwritten.
  std::int64_t channel_stride;
  std::int64_t zeros_before;
  std::int64_t width;
};

/// The sums of consecutive channels. A channel's rows are adjacent, and a vector past them is
/// readable.
struct ChannelSums {
  const float* data;
  std::int64_t channels;
  std::int64_t channel_stride;
};

struct ForwardEpilogue {
  const float* scales;  ///< These two are optional, and apply to the sums first.
  const float* shifts;
  Activation mid;
  Activation post;
  Patch residual;  ///< These two are of the first channel.
  MutablePatch y;
  std::int64_t residual_channel_stride;
  std::int64_t y_channel_stride;
};

struct GradientEpilogue {
  Prologue prologue;
  Patch x;
  Patch addend;
  MutablePatch dx;
};

struct StatisticsGradient {
  float mean;
  float constant;  ///< dx -= constant + (x - mean) * factor
  float factor;
};

/// Where one product's operands are. Here and below, a word is a float or a pair of bfloat16s.
struct Step {
  std::int32_t input;
  std::int32_t weight;
  std::uint32_t upcoming;  ///< The byte to prefetch meanwhile.
};

/// sums[row][t] (+)= the sum over steps of
/// weights[row_offsets[row] + step.weight] * input[step.input + t]
struct ConvTile {
  const void* weights;
  const std::int64_t* row_offsets;  ///< For a whole register tile, whatever `rows` is.
  const void* upcoming;             ///< The next call's weights.
  std::int64_t rows;
  const float* input;
  const Step* steps;
  std::int64_t step_count;
  std::int64_t positions;
  float* sums;
  std::int64_t sums_stride;
  bool accumulate;
};

/// sums[row][t] = the sum over steps of weights[row][step] * columns[t][step]
struct DotTile {
  Array weights;  ///< Rows of `steps`.
  std::int64_t rows;
  std::int64_t steps;
  const float* columns;  ///< Zeros fill each to a whole vector.
  std::int64_t column_stride;
  std::int64_t positions;
  float* sums;  ///< Rows of `positions`.
};

/// sums[step][channel] += the sum over t of input[offsets[step] + t] * panel[t][channel]
struct WeightTile {
  const float* panel;
  const void* input;
  const std::int32_t* offsets;
  std::int64_t positions;
  std::int64_t channels;
  float* sums;
};

/// target[column][row] = source[row][column], for whole vectors of both.
struct Transposition {
  const float* source;
  std::int64_t source_stride;
  const std::int32_t* row_offsets;  ///< If present, they replace `source_stride`.
  std::int64_t rows;
  std::int64_t columns;
  float* target;
  std::int64_t target_stride;
};

/// A node of the tree that fourier_kernels.hpp describes.
struct FourierNode {
  struct Factor {
    float real;
    float imaginary;
  };
  Factor root;
  /// Of the rounded root. Its conjugate would make every result a little too small.
  Factor reciprocal;
};

/// The discrete Fourier transform of `length` vectors, lane by lane, at the odd multiples of
/// pi / length. Of these frequencies, half are the conjugates of the others, and are left out.
struct Fourier {
  std::int64_t length;  ///< A power of two, from `min_fourier_length` to `max_fourier_length`.
  const FourierNode* tree;
  std::int64_t value_stride;
  std::int64_t frequency_stride;
};

inline constexpr std::int64_t min_fourier_length = 16;
inline constexpr std::int64_t max_fourier_length = 512;
/// A frequency has a real and an imaginary vector. The input's also has their sum.
inline constexpr std::int64_t complex_parts = 2;
inline constexpr std::int64_t input_parts = 3;

/// At one frequency, the sum over channels of input times the conjugate of weights. Channels and
/// outputs are in groups of a vector's lanes: input[group][segment][part][lane],
/// weights[group][channel][part][lane] and sums[group][segment][part][lane].
struct SpectralTile {
  const float* input;
  std::int64_t input_group_stride;
  const float* weights;
  std::int64_t weight_group_stride;
  float* sums;
  std::int64_t sums_group_stride;
  std::int64_t channels;
  std::int64_t segments;  ///< The kernel takes no more than its register tile holds, of these two.
  std::int64_t output_groups;
  const float* upcoming;  ///< A vector for each channel is prefetched from here.
  bool accumulate;
};

/// A NaN is the most of all.
struct Extremes {
  float least;
  float most;
};

/// No instruction set has wider vectors.
inline constexpr std::int64_t max_lanes = 16;

/// For CPUs that multiply two pairs of bfloat16s, and add both products, in one step.
struct Bf16Kernels {
  void (*conv_tile)(const ConvTile& tile);
  /// `input` is of bfloat16s, and `panel` of pairs of neighbouring positions.
  void (*weight_tile)(const WeightTile& tile);
  /// Rounds floats to adjacent bfloat16s. Writes whole vectors.
  void (*narrow)(const float* values, std::int64_t count, void* target);
  /// words[i][t] = {input[offsets[2 i] + t], input[offsets[2 i + 1] + t]}, for whole vectors of t.
  void (*pair_rows)(const float* input, const std::int32_t* offsets, std::int64_t pairs,
                    std::int64_t positions, float* words, std::int64_t word_stride);
};

struct Microkernels {
  std::int64_t lanes;
  std::int64_t conv_tile_channels;
  std::int64_t conv_tile_positions;
  std::int64_t dot_tile_channels;
  std::int64_t spectral_tile_segments;
  std::int64_t spectral_tile_groups;
  std::int64_t weight_tile_steps;
  std::int64_t panel_channels;

  void (*conv_tile)(const ConvTile& tile);
  void (*dot_tile)(const DotTile& tile);
  void (*weight_tile)(const WeightTile& tile);
  const Bf16Kernels* bf16;  ///< Null if the CPU has none.
  void (*transpose)(const Transposition& job);
  double (*sum)(const float* values, std::int64_t count);

  void (*stage)(PatchShape shape, const ChannelPatches& source, const PaddedRows& staged);
  void (*finish_forward)(PatchShape shape, const ChannelSums& sums,
                         const ForwardEpilogue& epilogue);
  /// Returns the sums of g and g * (x - mean), where g is the gradient of the norm's output.
  SumPair (*finish_gradient)(PatchShape shape, const float* sums, const GradientEpilogue& epilogue);

  void (*transform_input)(const Fourier& fourier, const float* values, float* spectrum);
  /// The `taps` are padded with zeros, and scaled so that `transform_back` needs no factor. Returns
  /// the sum of their magnitudes.
  float (*transform_filter)(const Fourier& fourier, const float* values, std::int64_t taps,
                            float* spectrum);
  void (*transform_back)(const Fourier& fourier, const float* spectrum, float* values);
  void (*spectral_tile)(const SpectralTile& tile);
  /// The same with input[group][channel][part][segment], for a sum over the real segments.
  void (*spectral_gradient_tile)(const SpectralTile& tile);
  /// totals[t] += the sum over rows of gains[row] * |rows[row][t]|, for whole vectors of t.
  void (*add_magnitudes)(const float* rows, std::int64_t row_stride, const float* gains,
                         std::int64_t row_count, std::int64_t positions, float* totals);
  /// Of values that are not negative.
  Extremes (*extremes)(const float* values, std::int64_t count);

  /// Returns the sums of x - pivot and of its square.
  SumPair (*moments)(PatchShape shape, Patch x, float pivot);
  void (*activation_gradient)(PatchShape shape, Activation activation, ActivationEnd end,
                              Patch value, Patch gradient, MutablePatch result);
  void (*statistics_gradient)(PatchShape shape, StatisticsGradient terms, Patch x, MutablePatch dx);

  /// Runs multiply-adds on registers alone, and returns the number of operations.
  double (*spin)(std::int64_t rounds);
};

extern const Microkernels portable_microkernels;
extern const Microkernels avx2_microkernels;
extern const Microkernels avx512_microkernels;
extern const Bf16Kernels avx512_bf16_kernels;

}  // namespace atrous::cpu
