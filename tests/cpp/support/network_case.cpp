#include "support/network_case.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "graph/run.hpp"
#include "reference/graph.hpp"

namespace atrous::test {
namespace {

Layer same_length(int64_t in_channels, int64_t out_channels, int64_t kernel_size = 1,
                  int64_t dilation = 1) {
  const int64_t pad = kernel_size / 2 * dilation;
  return {in_channels, out_channels, kernel_size, dilation, pad, pad};
}

NetworkCase::Parameters draw_parameters(const std::vector<graph::Parameter>& wanted, DataType type,
                                        Random& random) {
  NetworkCase::Parameters drawn;
  for (const auto& [name, member, shape, is_optional] : wanted) {
    if (is_optional && random.between(0, 3) == 0) continue;
    const int64_t size = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    const auto draw = [&](double low, double high) {
      Tensor tensor(random.pick({type, DataType::f32}), size);
      random.fill(tensor, low, high);
      return tensor;
    };
    const double limit = 1.5 / std::sqrt(size / shape.front());
    if (member == &LayerWeights::weight) drawn.weight = draw(-limit, limit);
    if (member == &LayerWeights::bias) drawn.bias = draw(-1, 1);
    if (member == &LayerWeights::gamma) drawn.gamma = draw(-1.5, 1.5);
    // Snake divides by its beta.
    if (member == &LayerWeights::beta) drawn.beta = is_optional ? draw(-1, 1) : draw(1, 2);
    if (member == &LayerWeights::running_mean) drawn.running_mean = draw(-1, 1);
    if (member == &LayerWeights::running_var) drawn.running_var = draw(1, 3);
  }
  return drawn;
}

}  // namespace

Graph splice_graph(int64_t channels) {
  Graph graph;
  int trunk = graph.add(Graph::Conv{same_length(4, channels), graph.add(Graph::Input{4})});
  int side = graph.add(Graph::Conv{same_length(channels, channels), trunk});
  for (const auto& [kernel_size, dilation] : {std::pair{11, 1}, {11, 4}, {21, 10}, {41, 25}}) {
    Layer layer = same_length(channels, channels, kernel_size, dilation);
    layer.norm = Norm::running;
    layer.pre = Activation::leaky_relu(0.1F);
    for (int unit = 0; unit < 4; ++unit) {
      trunk = graph.add(Graph::Conv{layer, graph.add(Graph::Conv{layer, trunk}), trunk});
    }
    side =
        graph.add(Graph::Sum{side, graph.add(Graph::Conv{same_length(channels, channels), trunk})});
  }
  side = graph.add(Graph::Crop{side, 5000, 5000});
  graph.outputs = {graph.add(Graph::Conv{same_length(channels, 3), side})};
  return graph;
}

Graph profile_graph() {
  Graph graph;
  int x = graph.add(Graph::Input{4});
  for (int level = 0; level <= 8; ++level) {
    Layer layer = level == 0 ? same_length(4, 64, 21) : same_length(64, 64, 3, 1 << level);
    layer.mid = Activation::relu();
    x = graph.add(Graph::Conv{layer, x, level == 0 ? std::nullopt : std::optional(x)});
  }
  x = graph.add(Graph::Conv{same_length(64, 2, 75), x});
  graph.outputs = {graph.add(Graph::Crop{x, 557, 557})};
  return graph;
}

NetworkCase::NetworkCase(Graph case_graph, NetworkShape case_shape, std::uint64_t seed)
    : graph(std::move(case_graph)), shape(std::move(case_shape)) {
  Random random(seed);
  const std::vector<int64_t> channels = graph::check_nodes(graph);
  for (std::size_t i = 0; i < channels.size(); ++i) {
    const Graph::Node& node = graph.nodes[i];
    if (const auto* input = std::get_if<Graph::Input>(&node)) {
      const Gaps gaps{random.between(0, 3), random.between(0, 3), random.between(0, 3)};
      const int64_t length = shape.lengths[inputs.size()];
      random.fill(inputs.emplace_back(shape.type, shape.batch, input->channels, length, gaps), -2,
                  2);
    } else if (const auto wanted = graph::parameters_of(node, channels[i]); !wanted.empty()) {
      parameters.push_back(draw_parameters(wanted, shape.type, random));
    }
  }
}

std::vector<LayerWeights> NetworkCase::weights() {
  std::vector<LayerWeights> sets(parameters.size());
  std::ranges::transform(parameters, sets.begin(), [](Parameters& own) {
    return LayerWeights{own.weight.array(), own.bias.array(),         own.gamma.array(),
                        own.beta.array(),   own.running_mean.array(), own.running_var.array()};
  });
  return sets;
}

void NetworkCase::run(const Context& context) {
  const Schedule schedule = Network(graph).schedule(shape, context);
  outputs.clear();
  for (const auto [channels, length] : schedule.output_shapes()) {
    outputs.emplace_back(shape.type, shape.batch, channels, length, Gaps{1, 2, 3});
  }
  std::vector<Signal> x(inputs.size());
  std::vector<MutableSignal> y(outputs.size());
  std::ranges::transform(inputs, x.begin(), &Tensor::signal);
  std::ranges::transform(outputs, y.begin(), &Tensor::signal);
  if (kernels == nullptr) {
    schedule.run({x, weights(), y}, Workspace(context, schedule.workspace_bytes()).context());
  } else {
    const graph::Plan plan(graph::compile(graph), shape, context, *kernels);
    graph::run(plan, {x, weights(), y}, Workspace(context, plan.workspace_bytes()).context());
  }
}

std::vector<Values> NetworkCase::oracle() const {
  std::vector<Values> x(inputs.size());
  std::vector<reference::Inputs> sets(parameters.size());
  std::ranges::transform(inputs, x.begin(), &Tensor::values);
  std::ranges::transform(parameters, sets.begin(), [](const Parameters& own) {
    return reference::Inputs{{},
                             own.weight.values(),
                             own.bias.values(),
                             {},
                             own.gamma.values(),
                             own.beta.values(),
                             own.running_mean.values(),
                             own.running_var.values()};
  });
  return reference::evaluate(graph, shape, x, sets);
}

void NetworkCase::expect_correct(const Context& context) {
  run(context);
  const std::vector<Values> expected = oracle();
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const double depth = std::sqrt(parameters.size() + 1);
    EXPECT_TRUE(
        is_close(outputs[i].values(), expected[graph.outputs[i]], depth * tolerance(shape.type)))
        << "in output " << i;
    EXPECT_TRUE(outputs[i].gaps_untouched()) << "in output " << i;
  }
}

}  // namespace atrous::test
