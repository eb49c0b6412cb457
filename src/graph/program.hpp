// A graph, checked and reduced to the operations that its outputs need. Nothing here has a length.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "atrous/network.hpp"
#include "graph/chain_option.hpp"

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

  /// Of an operation that has one.
  [[nodiscard]] const Layer& layer_of(const Operation& operation) const {
    return layers[operation.layer.value_or(0)];
  }

  std::vector<Graph::Node> nodes;
  std::vector<int64_t> channels;  ///< Of each tensor.
  std::vector<int> inputs;
  std::vector<Layer> layers;
  std::vector<Operation> operations;
  std::vector<View> outputs;
  /// For each tensor, the last operation that reads it. Outputs are read after all operations.
  std::vector<int> last_readers;
  std::vector<ChainOption> chain_options;
};

constexpr int64_t span_of(const Layer& layer) { return (layer.kernel_size - 1) * layer.dilation; }

/// For an empty batch of f32.
Problem problem_of(const Layer& layer, int64_t length);

}  // namespace atrous::graph
