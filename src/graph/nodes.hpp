// What a graph's nodes mean for shapes and weights. Errors name the node.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "atrous/graph.hpp"

namespace atrous::graph {

using std::int64_t;
using Statistics = Graph::Normalize::Statistics;

/// No length, padding or crop is larger, so that sums of them cannot overflow.
inline constexpr int64_t max_length = int64_t{1} << 40;

constexpr int64_t span_of(const Layer& layer) { return (layer.kernel_size - 1) * layer.dilation; }

constexpr Statistics statistics_of(Norm norm) {
  return norm == Norm::batch ? Statistics::batch : Statistics::running;
}

/// Of a dense layer of stride 1, for an empty batch of f32.
Problem problem_of(const Layer& layer, int64_t length);

/// Checks all that does not depend on lengths, and returns each node's channels.
std::vector<int64_t> check_nodes(const Graph& graph);
void refuse_batch_statistics(std::span<const Graph::Node> nodes);

/// Of each node of a checked graph. Throws if the lengths do not fit it.
std::vector<int64_t> measure_lengths(std::span<const Graph::Node> nodes,
                                     std::span<const int64_t> channels,
                                     std::span<const int64_t> input_lengths);

/// One of the arrays that a node takes.
struct Parameter {
  const char* name;
  Array LayerWeights::* member;
  std::vector<int64_t> shape;
  bool is_optional = false;
};

/// In the order of LayerWeights. Empty for a node without weights.
std::vector<Parameter> parameters_of(const Graph::Node& node, int64_t channels);

}  // namespace atrous::graph
