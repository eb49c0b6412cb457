#pragma once

#include <span>

#include "graph/program.hpp"

namespace atrous::graph {

/// Checks a graph, and gives each of its steps an operation, so that a pass has at most one step.
/// A layer that the kernels take as it is stays whole. The program lacks its last readers and
/// chain options. `node_lengths` may be empty, if no operand is stretched. So may
/// `is_wide`, which tells for each layer whether it is for the wide kernel.
Program lower(const Graph& graph, std::span<const int64_t> node_lengths,
              const std::vector<bool>& is_wide = {});

bool fits_layer_kernel(const Layer& layer);

}  // namespace atrous::graph
