#pragma once

#include <cstdint>

namespace atrous {

enum class DataType : std::uint8_t { f32, f16, bf16 };

constexpr int size_of(DataType type) { return type == DataType::f32 ? 4 : 2; }

/// An elementwise function. The default is the identity.
struct Activation {
  /// A Problem takes only leaky ReLUs. A network takes all.
  enum class Kind : std::uint8_t {
    leaky_relu,
    gelu,
    gelu_tanh,
    silu,
    elu,
    tanh,
    sigmoid,
    prelu,  ///< A leaky ReLU whose slope is the channel's `weight`.
    snake,  ///< x + sin(weight * x)^2 / (beta + slope), with the channel's `weight` and `beta`.
  };

  Kind kind = Kind::leaky_relu;
  /// The kind's parameter. A leaky ReLU multiplies negative values by it: it is finite and not
  /// negative, and 0 is ReLU. It is also ELU's alpha.
  float slope = 1;

  static constexpr Activation relu() { return {Kind::leaky_relu, 0}; }
  static constexpr Activation leaky_relu(float slope) { return {Kind::leaky_relu, slope}; }
  [[nodiscard]] constexpr bool is_identity() const {
    return kind == Kind::leaky_relu && slope == 1;
  }
};

/// Where the norm's mean and variance come from.
enum class Norm : std::uint8_t { none, running, batch };

/// y = post(mid(conv1d(pad(pre(norm(x))), weight, dilation) + bias) + residual)
struct Problem {
  std::int64_t batch = 0;
  std::int64_t in_channels = 0;
  std::int64_t out_channels = 0;
  std::int64_t length = 0;  ///< Of x.
  std::int64_t kernel_size = 1;
  std::int64_t dilation = 1;
  std::int64_t pad_left = 0;  ///< Zeros, added after `pre`.
  std::int64_t pad_right = 0;

  DataType type = DataType::f32;  ///< Of x, y, the residual and their gradients.
  bool allow_tf32 = true;         ///< Lets a GPU round f32 operands to a 10-bit mantissa.

  Norm norm = Norm::none;
  double eps = 1e-5;
  Activation pre{};
  Activation mid{};
  Activation post{};

  [[nodiscard]] constexpr std::int64_t output_length() const {
    return length + pad_left + pad_right - (kernel_size - 1) * dilation;
  }
};

}  // namespace atrous
