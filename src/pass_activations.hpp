// What each Activation::Kind computes in a pass, for every back end and the reference.
//
// A definition offers value(x), and gradient(x, dy): dy times the derivative at x. One with weights
// also offers their gradients, and some offer gradient_at_output(y, dy). It computes with a `Math`,
// which names its `Values` (one number or a vector), their element `Real`, and the functions that
// ExactMath shows.
#pragma once

#include <cmath>
#include <numbers>

#include "activation.hpp"

namespace atrous::pass {

template <class Number>
struct ExactMath {
  using Real = Number;
  using Values = Number;

  ATROUS_INLINE static Real exp(Real x) { return std::exp(x); }
  ATROUS_INLINE static Real expm1(Real x) {
    return std::expm1(x);
  }  ///< Others need serve only x <= 0.
  ATROUS_INLINE static Real tanh(Real x) { return std::tanh(x); }
  ATROUS_INLINE static Real sigmoid(Real x) { return 1 / (1 + std::exp(-x)); }
  ATROUS_INLINE static Real normal_cdf(Real x) {
    return std::erfc(-x / std::numbers::sqrt2_v<Real>) / 2;
  }
  ATROUS_INLINE static Real sin_squared(Real x) { return std::sin(x) * std::sin(x); }
  ATROUS_INLINE static Real sin_of_twice(Real x) { return std::sin(2 * x); }
};

template <class Math, class Values = typename Math::Values, class Real = typename Math::Real>
struct Gelu {
  ATROUS_INLINE Values value(Values x) const { return x * Math::normal_cdf(x); }
  ATROUS_INLINE Values gradient(Values x, Values dy) const {
    constexpr auto peak = static_cast<Real>(std::numbers::inv_sqrtpi / std::numbers::sqrt2);
    return dy * (Math::normal_cdf(x) + x * peak * Math::exp(x * x / -2));
  }
};

/// (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel.
template <class Math, class Values = typename Math::Values, class Real = typename Math::Real>
struct GeluTanh {
  static constexpr auto linear =
      static_cast<Real>(2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  static constexpr auto cubic = static_cast<Real>(0.044715 * linear);

  ATROUS_INLINE Values gate(Values x) const { return Math::sigmoid(x * (linear + cubic * x * x)); }
  ATROUS_INLINE Values value(Values x) const { return x * gate(x); }
  ATROUS_INLINE Values gradient(Values x, Values dy) const {
    const Values open = gate(x);
    return dy * (open + x * open * (1 - open) * (linear + 3 * cubic * x * x));
  }
};

template <class Math, class Values = typename Math::Values>
struct Silu {
  ATROUS_INLINE Values value(Values x) const { return x * Math::sigmoid(x); }
  ATROUS_INLINE Values gradient(Values x, Values dy) const {
    const Values open = Math::sigmoid(x);
    return dy * open * (1 + x * (1 - open));
  }
};

template <class Math, class Values = typename Math::Values, class Real = typename Math::Real>
struct Elu {
  Real alpha;

  ATROUS_INLINE Values value(Values x) const {
    // Without a branch for each value on the GPU.
    return (x > 0 ? x : Values{}) + alpha * Math::expm1(x > 0 ? Values{} : x);
  }
  ATROUS_INLINE Values gradient(Values x, Values dy) const {
    return x > 0 ? dy : dy * alpha * Math::exp(x);
  }
};

template <class Math, class Values = typename Math::Values>
struct Tanh {
  ATROUS_INLINE Values value(Values x) const { return Math::tanh(x); }
  ATROUS_INLINE Values gradient(Values x, Values dy) const {
    return gradient_at_output(value(x), dy);
  }
  ATROUS_INLINE Values gradient_at_output(Values y, Values dy) const { return dy * (1 - y * y); }
};

template <class Math, class Values = typename Math::Values>
struct Sigmoid {
  ATROUS_INLINE Values value(Values x) const { return Math::sigmoid(x); }
  ATROUS_INLINE Values gradient(Values x, Values dy) const {
    return gradient_at_output(value(x), dy);
  }
  ATROUS_INLINE Values gradient_at_output(Values y, Values dy) const { return dy * y * (1 - y); }
};

template <class Math, class Values = typename Math::Values, class Real = typename Math::Real>
struct Prelu {
  Real weight;

  ATROUS_INLINE Values value(Values x) const { return x > 0 ? x : x * weight; }
  ATROUS_INLINE Values gradient(Values x, Values dy) const { return x > 0 ? dy : dy * weight; }
  ATROUS_INLINE Values weight_gradient(Values x, Values dy) const {
    return x > 0 ? Values{} : x * dy;
  }
};

template <class Math, class Values = typename Math::Values, class Real = typename Math::Real>
struct Snake {
  Real weight;
  Real gain;  ///< 1 / (beta + slope)

  ATROUS_INLINE Values value(Values x) const { return x + gain * Math::sin_squared(weight * x); }
  ATROUS_INLINE Values gradient(Values x, Values dy) const {
    return dy * (1 + gain * weight * Math::sin_of_twice(weight * x));
  }
  ATROUS_INLINE Values weight_gradient(Values x, Values dy) const {
    return dy * gain * x * Math::sin_of_twice(weight * x);
  }
  ATROUS_INLINE Values beta_gradient(Values x, Values dy) const {
    return dy * Math::sin_squared(weight * x) * -gain * gain;
  }
};

ATROUS_INLINE constexpr bool has_weights(Activation::Kind kind) {
  return kind == Activation::Kind::prelu || kind == Activation::Kind::snake;
}

/// Snake's `gain`, from the channel's `beta`.
template <class Real>
ATROUS_INLINE Real snake_gain(Activation activation, Real beta) {
  return 1 / (beta + activation.slope);
}

/// Calls `action` with the definition that computes `activation`. Only the kinds that have weights
/// look at `weight` and `gain`.
template <class Math, class Action>
ATROUS_INLINE auto with_definition(Activation activation, typename Math::Real weight,
                                   typename Math::Real gain, Action action) {
  switch (activation.kind) {
    case Activation::Kind::gelu:
      return action(Gelu<Math>{});
    case Activation::Kind::gelu_tanh:
      return action(GeluTanh<Math>{});
    case Activation::Kind::silu:
      return action(Silu<Math>{});
    case Activation::Kind::elu:
      return action(Elu<Math>{activation.slope});
    case Activation::Kind::tanh:
      return action(Tanh<Math>{});
    case Activation::Kind::sigmoid:
      return action(Sigmoid<Math>{});
    case Activation::Kind::prelu:
      return action(Prelu<Math>{weight});
    case Activation::Kind::snake:
      return action(Snake<Math>{weight, gain});
    case Activation::Kind::leaky_relu:
      break;
  }
  return activation.slope == 0 ? action(Relu{}) : action(LeakyRelu{activation.slope});
}

/// The activation of one number, with its channel's `weight` and `beta`.
inline double exact_value(Activation activation, double x, double weight = 0, double beta = 0) {
  return with_definition<ExactMath<double>>(activation, weight, snake_gain(activation, beta),
                                            [x](auto function) { return function.value(x); });
}

}  // namespace atrous::pass
