#include "engine/model.hpp"

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

#include "graph/arena.hpp"
#include "graph/lowering.hpp"
#include "graph/refuse.hpp"
#include "graph/weights.hpp"

namespace atrous::engine {
namespace {

using graph::refuse;

void check_layout(const char* name, Engine::Layout layout, int64_t channels) {
  if (layout > Engine::Layout::nl) refuse("the ", name, " has an unknown layout");
  if (layout == Engine::Layout::nl && channels != 1) {
    refuse("the ", name, " has no axis for its ", channels, " channels");
  }
}

}  // namespace

std::shared_ptr<void> allocate_on_host(std::size_t bytes) {
  static constexpr std::align_val_t alignment{workspace_alignment};
  return {operator new(bytes, alignment), [](void* memory) { operator delete(memory, alignment); }};
}

std::size_t Weight::bytes() const {
  std::size_t count = size_of(type);
  for (const int64_t size : parameter.shape) count *= size;
  return count;
}

std::vector<Weight> list_weights(const Description& description) {
  const auto& [graph, format] = description;
  const std::vector<int64_t> channels = graph::check_nodes(graph);
  graph::refuse_batch_statistics(graph.nodes);
  const auto inputs = std::ranges::count_if(graph.nodes, [](const Graph::Node& node) {
    return std::holds_alternative<Graph::Input>(node);
  });
  if (inputs != 1 || graph.outputs.size() != 1) {
    refuse("an engine has one input and one output, but the graph has ", inputs, " and ",
           graph.outputs.size());
  }
  if (format.type > DataType::bf16) refuse("the input has an unknown type");
  check_layout("input", format.input, channels.front());
  check_layout("output", format.output, channels[graph.outputs.front()]);

  std::vector<Weight> weights;
  for (int node = 0; node < std::ssize(graph.nodes); ++node) {
    const int set = weights.empty() ? 0 : weights.back().set + 1;
    for (graph::Parameter& parameter : graph::parameters_of(graph.nodes[node], channels[node])) {
      weights.push_back({.parameter = std::move(parameter), .node = node, .set = set});
    }
  }
  return weights;
}

Model::Model(Description description, std::vector<Weight> weights)
    : description_(std::move(description)), weights_(std::move(weights)) {
  for (Weight& weight : weights_) {
    weight.offset = bytes_;
    bytes_ += round_up(weight.bytes(), graph::Arena::alignment);
  }
  memory_ = allocate_on_host(bytes_);
}

Model Model::copy_of(Description description, std::span<const LayerWeights> given) {
  std::vector<Weight> weights = list_weights(description);
  const std::size_t sets = weights.empty() ? 0 : weights.back().set + 1;
  if (given.size() != sets) {
    refuse("the network takes ", sets, " sets of weights, but got ", given.size());
  }
  graph::check_weights(graph::lower(description.graph, {}), given);

  const auto array_of = [&](const Weight& weight) {
    return given[weight.set].*weight.parameter.member;
  };
  std::erase_if(weights, [&](const Weight& weight) { return array_of(weight).data == nullptr; });
  for (Weight& weight : weights) weight.type = array_of(weight).type;
  Model model(std::move(description), std::move(weights));
  for (const Weight& weight : model.weights_) {
    std::memcpy(model.bytes_of(weight).data(), array_of(weight).data, weight.bytes());
  }
  return model;
}

std::vector<LayerWeights> Model::sets_in(const void* copy, std::size_t count) const {
  std::vector<LayerWeights> sets(count);
  for (const Weight& weight : weights_) {
    const void* const data = static_cast<const std::byte*>(copy) + weight.offset;
    sets[weight.set].*weight.parameter.member = {data, weight.type};
  }
  return sets;
}

}  // namespace atrous::engine
