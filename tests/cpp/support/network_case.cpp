#include "support/network_case.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "graph/run.hpp"

namespace atrous::test {
namespace {

class GraphDrawer {
 public:
  GraphDrawer(Random& random, GraphLimits limits)
      : random_(random),
        narrow_(random.between(1, limits.channels)),
        wide_(random.between(narrow_, limits.channels)),
        unit_(random.pick({1, 1, 2, 5})) {
    const int64_t length = random.between(1, random.pick({int64_t{20}, limits.length}));
    for (int i = random.pick({1, 1, 2}); i > 0; --i) {
      const int64_t channels = random.pick({narrow_, wide_});
      add(Graph::Input{channels}, channels, length);
      result_.lengths.push_back(length);
    }
  }

  SizedGraph draw() {
    for (int64_t i = random_.between(0, 12); i > 0; --i) {
      const int x = random_.between(0, 4) > 0 ? last() : any();
      const auto [channels, length] = shapes_[x];
      if (const int64_t kind = random_.between(0, 9); kind == 0) {
        crop(x, random_.between(0, (length - 1) / 2), random_.between(0, (length - 1) / 2));
      } else if (kind == 1) {
        add(Graph::Sum{x, partner(channels, length).value_or(x)}, channels, length);
      } else {
        add_layer(x);
      }
    }
    result_.graph.outputs = {last()};
    while (random_.between(0, 2) == 0) result_.graph.outputs.push_back(any());
    return result_;
  }

 private:
  [[nodiscard]] int last() const { return static_cast<int>(shapes_.size()) - 1; }
  int any() { return static_cast<int>(random_.between(0, last())); }

  int add(const Graph::Node& node, int64_t channels, int64_t length) {
    shapes_.push_back({channels, length});
    return result_.graph.add(node);
  }

  int crop(int x, int64_t left, int64_t right) {
    return add(Graph::Crop{x, left, right}, shapes_[x].channels, shapes_[x].length - left - right);
  }

  /// A recent tensor, cropped to this shape.
  std::optional<int> partner(int64_t channels, int64_t length) {
    for (int x = last(); x >= 0; --x) {
      const int64_t spare = shapes_[x].length - length;
      if (shapes_[x].channels != channels || spare < 0 || random_.between(0, 2) == 0) continue;
      const int64_t left = random_.pick({spare / 2, spare, random_.between(0, spare)});
      return spare == 0 ? x : crop(x, left, spare - left);
    }
    return std::nullopt;
  }

  void add_layer(int x) {
    const auto [channels, length] = shapes_[x];
    Layer layer{.in_channels = channels,
                .out_channels = random_.pick({narrow_, wide_, channels}),
                .kernel_size = random_.pick({1, 1, 2, 3, 3, 4, 7, 11}),
                .dilation = unit_ * random_.pick({1, 1, 1, 2, 3}),
                .norm = random_.pick({Norm::none, Norm::running})};
    const int64_t span = graph::span_of(layer);
    layer.pad_left = random_.pick({span / 2, span / 2, span, random_.between(0, span + 30)});
    layer.pad_right = random_.between(0, 3) > 0 ? std::max<int64_t>(span - layer.pad_left, 0)
                                                : random_.between(0, span + 30);
    if (random_.between(0, 5) == 0) layer.pad_left = layer.pad_right = 0;
    if (length + layer.pad_left + layer.pad_right <= span) layer.pad_left = span;
    for (Activation* activation : {&layer.pre, &layer.mid, &layer.post}) {
      *activation = Activation::leaky_relu(random_.pick({1.F, 1.F, 1.F, 0.F, 0.1F, 1.5F}));
    }
    const int64_t out_length = length + layer.pad_left + layer.pad_right - span;
    const auto residual = random_.coin() ? partner(layer.out_channels, out_length) : std::nullopt;
    add(Graph::Conv{layer, x, residual}, layer.out_channels, out_length);
  }

  Random& random_;
  int64_t narrow_;
  int64_t wide_;
  int64_t unit_;
  SizedGraph result_;
  std::vector<Schedule::OutputShape> shapes_;
};

Layer same_length(int64_t in_channels, int64_t out_channels, int64_t kernel_size = 1,
                  int64_t dilation = 1) {
  const int64_t pad = kernel_size / 2 * dilation;
  return {in_channels, out_channels, kernel_size, dilation, pad, pad};
}

NetworkCase::Parameters draw_parameters(const Layer& layer, DataType type, Random& random) {
  const auto draw = [&](int64_t size, double low, double high) {
    Tensor tensor(random.pick({type, DataType::f32}), size);
    random.fill(tensor, low, high);
    return tensor;
  };
  const int64_t fan_in = layer.in_channels * layer.kernel_size;
  const double limit = 1.5 / std::sqrt(fan_in);
  NetworkCase::Parameters drawn;
  drawn.weight = draw(layer.out_channels * fan_in, -limit, limit);
  if (random.between(0, 3) > 0) drawn.bias = draw(layer.out_channels, -1, 1);
  if (layer.norm == Norm::none) return drawn;
  if (random.between(0, 3) > 0) drawn.gamma = draw(layer.in_channels, -1.5, 1.5);
  if (random.between(0, 3) > 0) drawn.beta = draw(layer.in_channels, -1, 1);
  drawn.running_mean = draw(layer.in_channels, -1, 1);
  drawn.running_var = draw(layer.in_channels, 1, 3);
  return drawn;
}

}  // namespace

SizedGraph random_graph(Random& random, GraphLimits limits) {
  return GraphDrawer(random, limits).draw();
}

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
  for (const Graph::Node& node : graph.nodes) {
    if (const auto* input = std::get_if<Graph::Input>(&node)) {
      const Gaps gaps{random.between(0, 3), random.between(0, 3), random.between(0, 3)};
      const int64_t length = shape.lengths[inputs.size()];
      random.fill(inputs.emplace_back(shape.type, shape.batch, input->channels, length, gaps), -2,
                  2);
    } else if (const auto* conv = std::get_if<Graph::Conv>(&node)) {
      parameters.push_back(draw_parameters(conv->layer, shape.type, random));
    }
  }
}

void NetworkCase::run(const Context& context) {
  const Schedule schedule = Network(graph).schedule(shape, context);
  outputs.clear();
  for (const auto [channels, length] : schedule.output_shapes()) {
    outputs.emplace_back(shape.type, shape.batch, channels, length, Gaps{1, 2, 3});
  }
  std::vector<Signal> x(inputs.size());
  std::vector<MutableSignal> y(outputs.size());
  std::vector<LayerWeights> weights(parameters.size());
  std::ranges::transform(inputs, x.begin(), &Tensor::signal);
  std::ranges::transform(outputs, y.begin(), &Tensor::signal);
  std::ranges::transform(parameters, weights.begin(), [](Parameters& own) {
    return LayerWeights{own.weight.array(), own.bias.array(),         own.gamma.array(),
                        own.beta.array(),   own.running_mean.array(), own.running_var.array()};
  });
  if (kernels == nullptr) {
    schedule.run({x, weights, y}, Workspace(context, schedule.workspace_bytes()).context());
  } else {
    const graph::Plan plan(std::make_shared<graph::Program>(graph), shape, context, *kernels);
    graph::run(plan, {x, weights, y}, Workspace(context, plan.workspace_bytes()).context());
  }
}

std::vector<Values> NetworkCase::oracle() const {
  std::vector<Values> values;
  std::vector<int64_t> lengths;
  std::size_t input = 0;
  auto own = parameters.begin();
  for (const Graph::Node& node : graph.nodes) {
    Values result;
    if (const auto* conv = std::get_if<Graph::Conv>(&node)) {
      Problem problem = graph::problem_of(conv->layer, lengths[conv->x]);
      problem.batch = shape.batch;
      result =
          reference::forward(
              problem, {values[conv->x], own->weight.values(), own->bias.values(),
                        conv->residual ? values[*conv->residual] : Values{}, own->gamma.values(),
                        own->beta.values(), own->running_mean.values(), own->running_var.values()})
              .y;
      ++own;
      lengths.push_back(problem.output_length());
    } else if (const auto* sum = std::get_if<Graph::Sum>(&node)) {
      result = values[sum->first];
      std::ranges::transform(result, values[sum->second], result.begin(), std::plus());
      lengths.push_back(lengths[sum->first]);
    } else if (const auto* crop = std::get_if<Graph::Crop>(&node)) {
      const int64_t length = lengths[crop->x];
      for (auto row = values[crop->x].begin(); row != values[crop->x].end(); row += length) {
        result.insert(result.end(), row + crop->left, row + length - crop->right);
      }
      lengths.push_back(length - crop->left - crop->right);
    } else {
      result = inputs[input].values();
      lengths.push_back(shape.lengths[input++]);
    }
    values.push_back(std::move(result));
  }
  return values;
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
