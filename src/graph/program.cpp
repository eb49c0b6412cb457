#include "graph/program.hpp"

#include <algorithm>

#include "graph/lowering.hpp"
#include "graph/rewrites.hpp"
#include "graph/wide_program.hpp"

namespace atrous::graph {

Program::Program(const Graph& graph, std::span<const int64_t> node_lengths, PositionNorms norms)
    : Program(lower(graph, node_lengths)) {
  refuse_batch_statistics(graph.nodes);
  fold_into_layers(*this, NormFolding::on);
  fuse_passes(*this, norms);
  last_readers = find_last_readers(*this);
  chain_options = list_chain_options(*this);
}

std::shared_ptr<const Program> compile(const Graph& graph, std::span<const int64_t> node_lengths) {
  auto program = std::make_shared<Program>(graph, node_lengths);
  program->wide = make_wide_program(graph, node_lengths);
  program->chained = make_chained_program(graph, node_lengths);
  return program;
}

bool stretches(const Graph& graph, std::span<const int64_t> node_lengths) {
  const auto differ = [&](const auto& node) {
    if constexpr (requires { node.second; }) {
      return node_lengths[node.first] != node_lengths[node.second];
    }
    return false;
  };
  return std::ranges::any_of(graph.nodes,
                             [&](const Graph::Node& node) { return std::visit(differ, node); });
}

std::shared_ptr<const Program> fit_to_lengths(std::shared_ptr<const Program> program,
                                              std::span<const int64_t> input_lengths) {
  const Graph& graph = program->graph;
  const auto lengths = measure_lengths(graph.nodes, program->node_channels, input_lengths);
  return stretches(graph, lengths) ? compile(graph, lengths) : std::move(program);
}

}  // namespace atrous::graph
