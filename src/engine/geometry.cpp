#include "engine/geometry.hpp"

#include <numeric>

#include "graph/lowering.hpp"
#include "graph/rewrites.hpp"

namespace atrous::engine {
namespace {

constexpr int64_t max_period = 1 << 16;
constexpr int64_t max_rate = 1 << 24;

std::shared_ptr<const graph::Program> make_program(const Graph& graph,
                                                   std::span<const int64_t> node_lengths) {
  return std::make_shared<graph::Program>(graph, node_lengths, graph::PositionNorms::apart);
}

/// Returns false if two operands disagree, or if the numbers grow too large.
bool find_rates(const Geometry& geometry, std::vector<int64_t>& rates) {
  rates[geometry.input()] = 1;
  for (int i = 0; i < geometry.operations(); ++i) {
    const Access& main = geometry.accesses[i].front();
    const int64_t scale =
        main.stride / std::gcd(main.stride, rates[main.view.tensor] * main.phases);
    if (scale > 1) std::ranges::for_each(rates, [&](int64_t& rate) { rate *= scale; });
    if (scale > 1 && std::ranges::max(rates) > max_rate) return false;
    const int64_t rate = rates[main.view.tensor] * main.phases / main.stride;
    const auto agrees = [&](const Access& access) {
      return rates[access.view.tensor] * access.phases == rate * access.stride;
    };
    if (rate > max_rate || !std::ranges::all_of(geometry.accesses[i], agrees)) return false;
    rates[geometry.result_of(i)] = rate;
  }
  return rates[geometry.input()] <= max_period;
}

/// Gives the first and last positions that an input position reaches in a node.
struct Reacher {
  struct Reach {
    int64_t first;
    int64_t last;
  };
  const std::vector<Reach>& of;
  int64_t position;

  Reach operator()(const Graph::Input& /*input*/) const { return {position, position}; }
  Reach operator()(const Graph::Conv& conv) const {
    const Layer& layer = conv.layer;
    const auto [first, last] = of[conv.x];
    const int64_t span = graph::span_of(layer);
    const Reach reach =
        layer.form == Layer::Form::transposed
            ? moved({first * layer.stride, last * layer.stride + span}, -layer.pad_left)
            : Reach{graph::divide_up(first + layer.pad_left - span, layer.stride),
                    graph::divide_down(last + layer.pad_left, layer.stride)};
    return conv.residual ? both(reach, of[*conv.residual]) : reach;
  }
  Reach operator()(const Graph::Sum& sum) const { return both(of[sum.first], of[sum.second]); }
  Reach operator()(const Graph::Product& node) const {
    return both(of[node.first], of[node.second]);
  }
  Reach operator()(const Graph::Crop& crop) const { return moved(of[crop.x], -crop.left); }
  Reach operator()(const Graph::Pad& pad) const { return moved(of[pad.x], pad.left); }
  Reach operator()(const auto& pointwise) const { return of[pointwise.x]; }

  static Reach both(Reach a, Reach b) {
    return {std::min(a.first, b.first), std::max(a.last, b.last)};
  }
  static Reach moved(Reach reach, int64_t by) {
    constexpr int64_t far = 2 * graph::max_length;
    return {std::clamp(reach.first + by, -far, far), std::clamp(reach.last + by, -far, far)};
  }
};

}  // namespace

Geometry::Geometry(const Graph& graph, std::span<const int64_t> node_lengths)
    : program(make_program(graph, node_lengths)), rates(program->channels.size()) {
  for (const graph::Operation& operation : program->operations) {
    std::vector<Access>& list = accesses.emplace_back();
    for_each_access(*program, operation, [&](const Access& access) { list.push_back(access); });
  }
  if (find_rates(*this, rates)) period = rates[input()];
}

Lengths Geometry::lengths_for(int64_t input_length) const {
  const Lengths of_nodes =
      graph::measure_lengths(program->graph.nodes, program->node_channels, {&input_length, 1});
  Lengths lengths;
  lengths.reserve(program->lengths.size());
  for (const auto [node, extra] : program->lengths) lengths.push_back(of_nodes[node] + extra);
  return lengths;
}

Range Geometry::runnable(int operation, Range results, const Lengths& lengths) const {
  if (!program->operations[operation].layer) return results;
  const Access& access = accesses[operation].front();
  return {std::min(results.first, length_of(access.view, lengths) - 1 - access.first),
          std::max(results.end, access.first_to_reach(0) + 1)};
}

Range Geometry::reads(const Access& access, Range results, const Lengths& lengths) {
  return access.reads(results, length_of(access.view, lengths)).moved(access.view.left);
}

TensorRanges Geometry::needed_for(Range outputs, const Lengths& lengths) const {
  TensorRanges needed(lengths.size());
  needed[output().tensor] = outputs.moved(output().left);
  for (int i = operations() - 1; i >= 0; --i) {
    Range& results = needed[result_of(i)];
    results = runnable(i, results, lengths);
    for (const Access& access : accesses[i]) {
      Range& range = needed[access.view.tensor];
      range = hull(range, reads(access, results, lengths));
    }
  }
  return needed;
}

TensorRanges Geometry::reached_by(Range inputs, const Lengths& lengths) const {
  TensorRanges reached(lengths.size());
  reached[input()] = inputs;
  for (int i = 0; i < operations(); ++i) {
    Range results;
    for (const Access& access : accesses[i]) {
      const int64_t length = length_of(access.view, lengths);
      const Range read =
          graph::intersection(reached[access.view.tensor].moved(-access.view.left), {0, length});
      if (!read.is_empty()) results = hull(results, access.dependents(read, length));
    }
    reached[result_of(i)] = graph::intersection(results, {0, lengths[result_of(i)]});
  }
  return reached;
}

int64_t middle_of_reach(const Graph& graph, int64_t position) {
  std::vector<Reacher::Reach> reaches;
  reaches.reserve(graph.nodes.size());
  for (const Graph::Node& node : graph.nodes) {
    reaches.push_back(std::visit(Reacher{reaches, position}, node));
  }
  const auto [first, last] = reaches[graph.outputs.front()];
  return graph::divide_up(first + last, 2);
}

}  // namespace atrous::engine
