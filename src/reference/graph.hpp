#pragma once

#include <span>
#include <vector>

#include "atrous/network.hpp"
#include "reference/reference.hpp"

namespace atrous::reference {

/// The values of every node, each worked out as it is written. `weights` has a set for each node
/// that has weights, whose `x` and `residual` are unused.
std::vector<Values> evaluate(const Graph& graph, const NetworkShape& shape,
                             std::span<const Values> inputs, std::span<const Inputs> weights);

}  // namespace atrous::reference
