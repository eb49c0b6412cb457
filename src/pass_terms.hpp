// What a pass works out once for each channel, the same on every back end.
#pragma once

#include <cmath>

#include "pass.hpp"
#include "pass_activations.hpp"

namespace atrous::pass {

/// A norm gives (x - mean) * scale + shift. An activation has its `weight` in `scale`, and its
/// `gain` in `shift`.
struct Terms {
  float mean;
  float scale;
  float shift;
};

/// In both, read(array, index, absent) gives a value of an optional array. Whatever the norm lacks
/// does nothing.
template <class Index, class Read>
ATROUS_INLINE Terms running_terms(const LayerWeights& norm, float eps, Index channel, Read read) {
  Terms terms{read(norm.running_mean, channel, 0), read(norm.gamma, channel, 1),
              read(norm.beta, channel, 0)};
  const float variance = read(norm.running_var, channel, 1);
  terms.scale /= sqrtf(norm.running_var.data == nullptr ? 1 : variance + eps);
  return terms;
}

/// Statistics::position leaves its moments to the caller.
template <class Index, class Read>
ATROUS_INLINE Terms terms_of(const Step& step, Index sample, Index channel, int64_t channels,
                             Read read) {
  const auto index = step.shares_weights ? 0 : channel;
  if (step.kind == Step::Kind::activate && has_weights(step.activation.kind)) {
    const float weight = read(step.weights.weight, index, 1);
    if (step.activation.kind == Activation::Kind::prelu) return {0, weight, 0};
    return {0, weight, snake_gain(step.activation, read(step.weights.beta, index, 0))};
  }
  if (step.kind != Step::Kind::normalize) return {0, step.factor, step.offset};
  if (step.statistics == Statistics::running) {
    return running_terms(step.weights, step.eps, index, read);
  }
  Moments moments{0, 1};
  if (step.statistics == Statistics::batch) moments = step.moments[channel];
  if (step.statistics == Statistics::group) {
    const auto narrow = [](int64_t value) { return static_cast<std::uint32_t>(value); };
    const std::uint32_t group =
        step.groups == 1 ? 0 : narrow(channel) / (narrow(channels) / narrow(step.groups));
    moments = step.moments[sample * step.groups + group];
  }
  return {moments.mean, read(step.weights.gamma, index, 1) * moments.inv_std,
          read(step.weights.beta, index, 0)};
}

}  // namespace atrous::pass
