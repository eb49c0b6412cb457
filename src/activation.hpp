// What each Activation::Kind computes, for every back end and the reference.
//
// A definition is a struct that holds the activation's parameter, if it has one, and offers:
//   value(x)
//   gradient(x, dy)             dy times the derivative at x
//   gradient_at_output(y, dy)   optional: the same from y = value(x), which `post` needs to train
//   parameter_name, parameter_rule and is_valid(), if some parameters are refused
// They are templates, called with floats and doubles. The CPU passes whole vectors to those that
// accept any `Values`, and single floats to those that ask for a `std::floating_point`.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <type_traits>

#include "atrous/problem.hpp"
#include "host_device.hpp"

namespace atrous {

struct LeakyRelu {
  float slope;  ///< 0 is `Relu`'s.

  static constexpr const char* parameter_name = "slope";
  static constexpr const char* parameter_rule = "finite and not negative";
  [[nodiscard]] bool is_valid() const { return std::isfinite(slope) && slope >= 0; }

  template <class Values>
  ATROUS_INLINE Values value(Values x) const {
    return x < 0 ? x * slope : x;
  }
  template <class Values>
  ATROUS_INLINE Values gradient(Values x, Values dy) const {
    return x > 0 ? dy : dy * slope;
  }
  template <class Values>
  ATROUS_INLINE Values gradient_at_output(Values y, Values dy) const {
    return gradient(y, dy);
  }
};

/// A leaky ReLU with slope 0 selects where the others multiply, so that -infinity and a masked NaN
/// gradient give 0. As in PyTorch, a NaN input lets the gradient through.
struct Relu {
  template <class Values>
  ATROUS_INLINE Values value(Values x) const {
    return x < 0 ? Values{} : x;
  }
  template <class Values>
  ATROUS_INLINE Values gradient(Values x, Values dy) const {
    return x <= 0 ? Values{} : dy;
  }
  template <class Values>
  ATROUS_INLINE Values gradient_at_output(Values y, Values dy) const {
    return gradient(y, dy);
  }
};

/// The definition of each Activation::Kind, in that order.
using ActivationTable = std::tuple<LeakyRelu>;

inline constexpr std::size_t activation_kinds = std::tuple_size_v<ActivationTable>;

/// Calls `action` with the table's row. The kind must be valid, so the last row needs no test.
template <std::size_t Row = 0, class Action>
ATROUS_INLINE auto with_kind(Activation activation, Action action) {
  if constexpr (Row + 1 < activation_kinds) {
    if (static_cast<std::size_t>(activation.kind) != Row)
      return with_kind<Row + 1>(activation, action);
  }
  using Function = std::tuple_element_t<Row, ActivationTable>;
  if constexpr (std::is_empty_v<Function>) {
    return action(Function{});
  } else {
    return action(Function{activation.slope});
  }
}

/// Kernels have shorter code for two of the leaky ReLUs.
ATROUS_INLINE bool is_leaky_relu(Activation activation) {
  return activation_kinds == 1 || activation.kind == Activation::Kind::leaky_relu;
}
ATROUS_INLINE bool is_relu(Activation activation) {
  return is_leaky_relu(activation) && activation.slope == 0;
}
ATROUS_INLINE bool is_identity(Activation activation) {
  return is_leaky_relu(activation) && activation.slope == 1;
}

/// Calls `action` with the definition that computes `activation`.
template <class Action>
ATROUS_INLINE auto with_activation(Activation activation, Action action) {
  if (is_relu(activation)) return action(Relu{});
  return with_kind(activation, action);
}

/// Which of an activation's values is at hand when its gradient is needed.
enum class ActivationEnd : std::uint8_t { input, output };

template <class Function>
concept HasGradientAtOutput =
    requires(Function function) { function.gradient_at_output(0.F, 0.F); };

/// `end` is the output only for a definition that has a gradient there.
template <class Function, class Values>
ATROUS_INLINE Values gradient_at(ActivationEnd end, Function function, Values value, Values dy) {
  if constexpr (HasGradientAtOutput<Function>) {
    if (end == ActivationEnd::output) return function.gradient_at_output(value, dy);
  }
  return function.gradient(value, dy);
}

}  // namespace atrous
