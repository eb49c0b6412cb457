// A graph lowered for training. Each pass but a dropout has one step at most, so each has a simple
// gradient.
#pragma once

#include <functional>

#include "atrous/training.hpp"
#include "graph/program.hpp"

namespace atrous::training {

using graph::Operation;
using graph::Program;
using graph::Statistics;
using graph::View;
using std::int64_t;

/// `node_lengths` may be empty, if no operand is stretched. Which gradients are goals doesn't
/// matter.
Program lower(const Graph& graph, std::span<const int64_t> node_lengths,
              const TrainingGoals& goals);

enum class Kind : std::uint8_t {
  layer,
  filter,
  pad,
  spread,
  merge,
  measure,
  softmax,
  drop,  ///< See dropout.hpp.
  // These have a step:
  rectify,
  activate,
  scale,
  normalize,
  add,
  multiply,
};

Kind kind_of(const Operation& operation);

/// Whether its gradient follows from its result, in place of its operand.
bool reads_own_result(const Operation& operation);

inline const graph::Step& step_of(const Operation& operation) {
  return operation.pass.steps.front();
}
template <class End>
const End& end_of(const Operation& operation) {
  return std::get<End>(operation.pass.end);
}

/// The set that holds an operation's weight and bias, if it takes any.
std::optional<int> weights_of(const Program& program, const Operation& operation);

/// The set that holds its gamma and beta, if it takes any. Only a layer's can be another.
std::optional<int> norm_weights_of(const Program& program, const Operation& operation);

/// Which tensors depend on a wanted input, or on an operation whose own gradients are wanted.
std::vector<bool> find_differentiated(const Program& program, const std::vector<bool>& inputs,
                                      const std::function<bool(const Operation&)>& is_wanted);

}  // namespace atrous::training
