// The trips through memory that a network makes between its layers. Values are floats throughout.
#pragma once

#include <array>
#include <cstdint>

#include "atrous/graph.hpp"
#include "atrous/views.hpp"

namespace atrous::pass {

using std::int64_t;
using Statistics = Graph::Normalize::Statistics;
using Padding = Graph::Pad::Mode;

struct alignas(8) Moments {
  float mean;
  float inv_std;
};

/// What happens to a value at (sample, channel, position).
struct Step {
  enum class Kind : std::uint8_t { activate, scale, normalize, add, multiply };

  Kind kind = Kind::activate;
  /// `add` and `multiply` apply it to their operand, and take only the kinds without weights.
  Activation activation{};
  bool shares_weights = false;

  float factor = 1;
  float offset = 0;

  Statistics statistics = Statistics::none;
  int64_t groups = 1;
  float eps = 0;
  /// (channels) for Statistics::batch, (batch, groups) for group, (batch, length) for position.
  const Moments* moments = nullptr;

  LayerWeights weights{};  ///< Of `activate` and `normalize`.

  Signal operand{};           ///< One channel is repeated by a stride of 0.
  bool is_stretched = false;  ///< The operand has one position.
};

inline constexpr int max_steps = 6;

struct Steps {
  int count = 0;
  std::array<Step, max_steps> list{};
};

/// A (batch, channels, length) tensor that is worked out as it is read: `steps` applied to x.
struct Values {
  int64_t batch = 0;
  int64_t channels = 0;
  int64_t length = 0;
  DataType type = DataType::f32;  ///< Of every signal in the pass.
  Signal x{};
  Steps steps{};
};

/// Reads x as a transposed layer's phases. With u = t + first and r = u % count, the value at
/// (c, t) is x[r * channels + c, u / count].
struct Merge {
  int64_t count = 1;
  int64_t first = 0;
  /// If present, the phases from `rest_phase` on are here instead, counted from there.
  Signal rest{};
  int64_t rest_phase = 0;
};

/// Pads the values, and lays them out as a strided layer's phases:
/// result[r * channels + c, t] = padded[c, first + t * stride + r * spacing], for r < phases.
/// The padded values keep their positions, so `first` is negative for a pad on the left. Positions
/// further out than the mode defines may hold anything, and must not be read.
struct Spread {
  Padding padding = Padding::zeros;
  int64_t first = 0;
  int64_t stride = 1;
  int64_t phases = 1;
  int64_t spacing = 1;
  int64_t length = 0;  ///< Of the result.
};

/// Stores values. At most one of `merge.count` and `spread.stride` is above 1, and a map that
/// merges does not pad.
struct Map {
  Values values{};
  Merge merge{};
  Spread spread{};
  MutableSignal result{};
};

/// A depthwise layer: result = after(bias[c] + sum over j of weight[c, j] *
/// values[c, first + t * stride + j * dilation]), with zeros outside the values.
struct Filter {
  Values values{};
  Array weight{};
  Array bias{};
  int64_t kernel_size = 1;
  int64_t dilation = 1;
  int64_t stride = 1;
  int64_t first = 0;
  int64_t length = 0;  ///< Of the result.
  Steps after{};
  MutableSignal result{};
};

/// Writes the table that a `normalize` step with the same statistics reads.
struct Measure {
  Values values{};
  Statistics statistics = Statistics::group;
  int64_t groups = 1;
  float eps = 0;
  Moments* moments = nullptr;
};

struct Softmax {
  Values values{};
  bool is_log = false;
  MutableSignal result{};
};

/// Makes the weights of a dense layer of stride 1 from those of any dense or transposed one.
///
/// The source is (out_channels, in_channels, kernel_size), or transposed. For the phases
/// r = first_phase + p with p < phases, and the taps q < taps:
///   dense:       weight[o, p * in_channels + i, q]  = source[o, i, q * period + r]
///   transposed:  weight[p * out_channels + o, i, q] = source[i, o, (taps - 1 - q) * period + r]
/// A transposed layer's bias is repeated for each phase. A norm after the layer multiplies output
/// o's weights by gamma / sqrt(running_var + eps), and turns its bias into the norm of that bias.
struct Derivation {
  Array source{};
  Array source_bias{};
  int64_t in_channels = 0;
  int64_t out_channels = 0;
  int64_t kernel_size = 1;
  bool is_transposed = false;

  int64_t period = 1;
  int64_t first_phase = 0;
  int64_t phases = 1;
  int64_t taps = 1;

  LayerWeights norm{};  ///< Whatever it lacks does nothing.
  float eps = 0;

  MutableArray weight{};
  float* bias = nullptr;  ///< Null if none is wanted.
};

}  // namespace atrous::pass
