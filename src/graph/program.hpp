// A graph, checked and reduced to the operations that its outputs need. Nothing here has a length.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "atrous/network.hpp"

namespace atrous::graph {

using std::int64_t;

/// No length, padding or crop is larger, so that sums of them cannot overflow.
inline constexpr int64_t max_length = int64_t{1} << 40;

/// A tensor without some positions at its ends. Crops become views, and never run.
struct View {
  int tensor = 0;
  int64_t left = 0;
  int64_t right = 0;
};

/// result = layer(x) with `addend` as its residual, or else x + addend.
struct Operation {
  std::optional<int> layer;
  View x;
  std::optional<View> addend;
  int result = 0;

  template <class Visit>
  void for_each_operand(const Visit& visit) const {
    visit(x);
    if (addend) visit(*addend);
  }
};

/// Tensors keep the graph's numbers.
struct Program {
  explicit Program(const Graph& graph);

  std::vector<Graph::Node> nodes;
  std::vector<int64_t> channels;  ///< Of each tensor.
  std::vector<int> inputs;
  std::vector<Layer> layers;
  std::vector<Operation> operations;
  std::vector<View> outputs;
};

constexpr int64_t span_of(const Layer& layer) { return (layer.kernel_size - 1) * layer.dilation; }

/// For an empty batch of f32.
Problem problem_of(const Layer& layer, int64_t length);

}  // namespace atrous::graph
