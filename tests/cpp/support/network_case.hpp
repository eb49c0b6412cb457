#pragma once

#include <vector>

#include "atrous/network.hpp"
#include "network_kernels.hpp"
#include "support/harness.hpp"
#include "support/random_graph.hpp"

namespace atrous::test {

/// SpliceAI's shape and BPNet's.
Graph splice_graph(int64_t channels = 32);
Graph profile_graph();

/// Every tensor of a network's call. Inputs and weights start random.
struct NetworkCase {
  struct Parameters {
    Tensor weight, bias, gamma, beta, running_mean, running_var;
  };

  NetworkCase(Graph graph, NetworkShape shape, std::uint64_t seed = 0);

  [[nodiscard]] std::vector<LayerWeights> weights();
  /// Makes new outputs, with gaps.
  void run(const Context& context);
  /// The float64 values of every tensor of the graph.
  [[nodiscard]] std::vector<Values> oracle() const;
  void expect_correct(const Context& context);

  Graph graph;
  NetworkShape shape;
  const NetworkKernels* kernels = nullptr;  ///< Instead of the back end's own.
  std::vector<Tensor> inputs;
  std::vector<Parameters> parameters;
  std::vector<Tensor> outputs;
};

}  // namespace atrous::test
