#pragma once

#include <vector>

#include "atrous/network.hpp"
#include "support/harness.hpp"

namespace atrous::test {

struct SizedGraph {
  Graph graph;
  std::vector<int64_t> lengths;  ///< Of the inputs.
};

struct GraphLimits {
  int64_t channels = 12;
  int64_t length = 200;
  bool has_all_nodes = false;  ///< And layers of every form, stride and activation.
  bool suits_chains = false;  ///< Those layers are dense, of stride 1, with steps that chains take.
};

/// Layers of any padding, with residuals, sums and crops between any tensors that fit.
SizedGraph random_graph(Random& random, GraphLimits limits = {});

}  // namespace atrous::test
