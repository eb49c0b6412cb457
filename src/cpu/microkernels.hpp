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

/// Adjacent rows of floats, each with zeros before and after the patch's row.
struct PaddedRows {
  float* data;  ///< Up to a vector past the last row is overwritten.
  std::int64_t zeros_before;
  std::int64_t width;
};

struct ForwardEpilogue {
  float bias;
  Activation mid;
  Activation post;
  Patch residual;
  MutablePatch y;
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

/// sums[channel][t] (+)= the sum over steps of weights[step][channel] * input[offsets[step] + t]
struct ConvTile {
  const float* weights;
  const float* input;
  const std::int32_t* offsets;
  std::int64_t steps;
  std::int64_t positions;
  float* sums;
  std::int64_t sums_stride;
  bool accumulate;
};

/// sums[step][channel] += the sum over t of input[offsets[step] + t] * panel[t][channel]
struct WeightTile {
  const float* panel;
  const float* input;
  const std::int32_t* offsets;
  std::int64_t positions;
  std::int64_t channels;
  float* sums;
};

/// What the paired form stages of a channel. paired_form.hpp says what a, b and c are.
enum PairPlane : std::uint8_t { plane_a, plane_b, plane_a_minus_b, plane_c_minus_b, pair_planes };

/// No instruction set has wider vectors.
inline constexpr std::int64_t max_lanes = 16;

struct Microkernels {
  std::int64_t conv_tile_channels;  ///< A multiple of 4.
  std::int64_t conv_tile_positions;
  std::int64_t weight_tile_steps;
  std::int64_t panel_channels;

  void (*conv_tile)(const ConvTile& tile);
  void (*weight_tile)(const WeightTile& tile);
  /// panel[t][channel] = rows[channel][t], for whole vectors of t and of channels.
  void (*transpose)(const float* rows, std::int64_t row_stride, std::int64_t channels,
                    std::int64_t positions, float* panel);
  double (*sum)(const float* values, std::int64_t count);

  void (*stage)(PatchShape shape, Patch source, Prologue prologue, PaddedRows staged);
  /// In both, the rows of `sums` are adjacent, and a vector past them is readable.
  void (*finish_forward)(PatchShape shape, const float* sums, ForwardEpilogue epilogue);
  /// Returns the sums of g and g * (x - mean), where g is the gradient of the norm's output.
  SumPair (*finish_gradient)(PatchShape shape, const float* sums, GradientEpilogue epilogue);

  /// totals[t] += gain * |prologue(source[t])|. These three may touch a vector past each plane, and
  /// two past a row.
  void (*add_magnitudes)(PatchShape shape, Patch source, Prologue prologue, float gain,
                         float* totals);
  /// Writes each PairPlane. The differences are one dilation shorter than `pairs`.
  void (*split_pairs)(const float* row, std::int64_t dilation, std::int64_t pairs, float* planes,
                      std::int64_t stride);
  /// Adds the second of three planes of sums to the other two, and puts those back in order.
  void (*merge_pairs)(const float* sums, std::int64_t stride, std::int64_t dilation,
                      std::int64_t pairs, float* row);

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

}  // namespace atrous::cpu
