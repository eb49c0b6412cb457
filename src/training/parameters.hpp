#pragma once

#include "atrous/training.hpp"

namespace atrous::training {

/// Where a parameter's gradient goes. Null for running statistics.
constexpr MutableArray LayerGradients::* gradient_member(Array LayerWeights::* parameter) {
  if (parameter == &LayerWeights::weight) return &LayerGradients::weight;
  if (parameter == &LayerWeights::bias) return &LayerGradients::bias;
  if (parameter == &LayerWeights::gamma) return &LayerGradients::gamma;
  return parameter == &LayerWeights::beta ? &LayerGradients::beta : nullptr;
}

}  // namespace atrous::training
