#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include "atrous/problem.hpp"

namespace atrous::plan {

/// What the planners know of a GPU and the instructions to be used on it.
struct Machine {
  bool wgmma = false;
  int multiprocessors = 0;
  int shared_bytes = 0;

  bool operator==(const Machine&) const = default;
};

/// What the epilogue adds to the result.
enum class Addend : std::uint8_t { none, input, other };

/// A bare convolution: the forward one, or the one that gives the input's gradient.
struct ConvShape {
  std::int64_t batch = 0;
  int in_channels = 0;
  int out_channels = 0;
  std::int64_t in_length = 0;
  std::int64_t out_length = 0;
  int taps = 0;
  int dilation = 0;
  std::int64_t pad_left = 0;  ///< May be negative.
  int element_bytes = 0;
  int products = 1;            ///< 3 for fp32 accuracy: operands are split into two tf32 parts.
  bool flips_weights = false;  ///< And transposes them, for the input's gradient.
  bool is_gradient = false;    ///< The epilogue applies the derivative of the norm and `pre`.
  Addend addend = Addend::none;
  bool has_known_range = false;     ///< A norm's parameters say how large each channel should be.
  bool follows_statistics = false;  ///< Packing is then hidden behind them.
  bool has_plain_weights = false;   ///< They have the elements' type, and rows of aligned chunks.

  bool operator==(const ConvShape&) const = default;

  /// Whether dense rows of the output end off 16-byte boundaries.
  [[nodiscard]] constexpr bool is_ragged() const { return out_length * element_bytes % 16 != 0; }
};

/// What a planner is asked.
struct Request {
  ConvShape shape;
  Machine machine;
  bool has_rider = false;  ///< Only for a weight gradient.

  bool operator==(const Request&) const = default;
};

constexpr ConvShape forward_shape(const Problem& problem) {
  return {.batch = problem.batch,
          .in_channels = static_cast<int>(problem.in_channels),
          .out_channels = static_cast<int>(problem.out_channels),
          .in_length = problem.length,
          .out_length = problem.output_length(),
          .taps = static_cast<int>(problem.kernel_size),
          .dilation = problem.kernel_size == 1 ? 1 : static_cast<int>(problem.dilation),
          .pad_left = problem.pad_left,
          .element_bytes = size_of(problem.type),
          .products = problem.type == DataType::f32 && !problem.allow_tf32 ? 3 : 1};
}

/// dx is dy convolved with the flipped, transposed weights.
constexpr ConvShape input_gradient_shape(const Problem& problem) {
  const ConvShape forward = forward_shape(problem);
  ConvShape shape = forward;
  shape.flips_weights = shape.is_gradient = true;
  shape.in_channels = forward.out_channels;
  shape.out_channels = forward.in_channels;
  shape.in_length = forward.out_length;
  shape.out_length = forward.in_length;
  shape.pad_left = std::int64_t{forward.taps - 1} * forward.dilation - forward.pad_left;
  // A guess, as the size of a workspace must follow from the problem alone.
  const bool may_add_dy =
      shape.in_channels == shape.out_channels && shape.in_length == shape.out_length;
  shape.addend = may_add_dy ? Addend::input : Addend::none;
  return shape;
}

/// With nothing before the convolution, dx is this layer of dy, whose epilogue is quicker.
constexpr std::optional<Problem> input_gradient_layer(const Problem& problem) {
  const std::int64_t span = (problem.kernel_size - 1) * problem.dilation;
  if (problem.norm != Norm::none || !problem.pre.is_identity() ||
      std::max(problem.pad_left, problem.pad_right) > span) {
    return std::nullopt;
  }
  Problem layer = problem;
  std::swap(layer.in_channels, layer.out_channels);
  layer.length = problem.output_length();
  layer.pad_left = span - problem.pad_left;
  layer.pad_right = span - problem.pad_right;
  layer.mid = layer.post = {};
  return layer;
}

}  // namespace atrous::plan
