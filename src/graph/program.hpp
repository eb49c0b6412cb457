// A graph, checked and reduced to the operations that its outputs need. Nothing here has a length.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "atrous/network.hpp"
#include "graph/chain_option.hpp"
#include "graph/nodes.hpp"
#include "graph/operation.hpp"
#include "plan/chain_job.hpp"

namespace atrous::graph {

/// A tensor is as long as a node, and some positions more.
struct Length {
  int node = 0;
  int64_t extra = 0;
};

/// Whether a norm over each position's channels may join the pass after it. Its table must have
/// the range that the pass reads, so only passes over whole rows can take it in.
enum class PositionNorms : bool { apart, fused };

/// Where the gates of a layer's activations start, in words. See plan/chain_job.hpp.
struct LayerGates {
  std::optional<int64_t> pre{};
  std::optional<int64_t> mid{};
};

/// Tensors have numbers of their own, since a node can give several or none.
struct Program {
  Program() = default;
  /// For inference. `node_lengths`, if given, tells which operands have their position repeated.
  explicit Program(const Graph& graph, std::span<const int64_t> node_lengths = {},
                   PositionNorms norms = PositionNorms::fused);

  /// Of an operation that has one.
  [[nodiscard]] const Layer& layer_of(const Operation& operation) const {
    return layers[operation.layer.value_or(0)];
  }
  [[nodiscard]] View whole(int tensor) const {
    return {.tensor = tensor, .channels = channels[tensor]};
  }
  [[nodiscard]] bool has_all_channels(View view) const {
    return view.channels == channels[view.tensor];
  }
  [[nodiscard]] bool is_whole(View view) const {
    return has_all_channels(view) && view.left == 0 && view.right == 0;
  }
  [[nodiscard]] LayerGates gates_of(const Operation& operation) const {
    return operation.layer && !gates.empty() ? gates[*operation.layer] : LayerGates{};
  }
  [[nodiscard]] int gate_count(const Operation& operation) const {
    return (gates_of(operation).pre ? 1 : 0) + (gates_of(operation).mid ? 1 : 0);
  }
  [[nodiscard]] bool is_blocked(int tensor) const {
    return !blocked_phases.empty() && blocked_phases[tensor] > 0;
  }

  Graph graph;
  std::vector<int64_t> node_channels;
  std::vector<std::vector<Parameter>> parameters;  ///< Of each node that has weights.

  // Of each tensor:
  std::vector<int64_t> channels;
  std::vector<Length> lengths;
  /// The last operation that reads it. Outputs are read after all operations.
  std::vector<int> last_readers;
  /// If it is blocked (see plan/wide_job.hpp), or else 0. Only a wide program has these.
  std::vector<int64_t> blocked_phases;

  std::vector<int> inputs;
  std::vector<Layer> layers;         ///< All dense, of stride 1, and with only leaky ReLUs.
  std::vector<LayerSource> sources;  ///< Of each of those.
  std::vector<Operation> operations;
  std::vector<View> outputs;
  std::vector<ChainOption> chain_options;

  // Only for a part of a training pass:
  chain::Gating gating = chain::Gating::none;
  std::vector<LayerGates> gates;  ///< Of each layer. One that has any runs only in a chain.

  // For the calls that can use the wide kernel. Each may be null. See wide_program.hpp.
  std::shared_ptr<const Program> wide;
  std::shared_ptr<const Program> chained;
};

/// A program for inference, with those for Hopper.
std::shared_ptr<const Program> compile(const Graph& graph,
                                       std::span<const int64_t> node_lengths = {});

/// Whether a sum or a product repeats an operand's only position at these lengths.
bool stretches(const Graph& graph, std::span<const int64_t> node_lengths);

/// The program itself, or another for its graph if these lengths stretch an operand.
std::shared_ptr<const Program> fit_to_lengths(std::shared_ptr<const Program> program,
                                              std::span<const int64_t> input_lengths);

}  // namespace atrous::graph
