#include "atrous/training.hpp"

#include <cmath>
#include <numeric>

#include "reference/graph.hpp"
#include "support/network_case.hpp"
#include "training/jobs/draw_mask.hpp"

namespace atrous::test {
namespace {

Tensor shaped_like(const Tensor& tensor) {
  Tensor copy = tensor;
  copy.assign(Values(tensor.size(), NAN));
  return copy;
}

double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// Both passes of a network in f32, with all gradients.
struct TrainingCase {
  TrainingCase(const Graph& graph, const NetworkShape& shape, const Context& own_context)
      : network(graph, shape),
        context(own_context),
        schedule(TrainingNetwork(graph).schedule(shape,
                                                 {std::vector(network.inputs.size(), true),
                                                  std::vector(network.parameters.size(), true)},
                                                 context)) {
    for (Tensor& input : network.inputs) {
      x.push_back(input.signal());
      dx.push_back(gradients.emplace_back(shaped_like(input)).signal());
    }
    for (auto& [weight, bias, gamma, beta, mean, var] : network.parameters) {
      weights.push_back(
          {weight.array(), bias.array(), gamma.array(), beta.array(), mean.array(), var.array()});
      const auto target = [&](const Tensor& like) {
        return gradients.emplace_back(shaped_like(like)).array();
      };
      dweights.push_back({target(weight), target(bias), target(gamma), target(beta)});
    }
    Random random(1);
    for (const auto [channels, length] : schedule.output_shapes()) {
      const Tensor blank(shape.type, shape.batch, channels, length, Gaps{1, 2, 3});
      y.push_back(network.outputs.emplace_back(blank).signal());
      random.fill(output_gradients.emplace_back(blank), -1, 1);
      dy.push_back(output_gradients.back().signal());
    }
    for (const std::size_t bytes : schedule.saved_bytes()) {
      saved.push_back(blocks.emplace_back(context, bytes).context().workspace);
    }
  }

  [[nodiscard]] TrainingArgs args() const { return {{x, weights, y}, saved}; }
  void forward() {
    const Workspace workspace(context, schedule.forward_workspace_bytes(args(), context));
    schedule.forward(args(), workspace.context());
  }
  void backward(bool uses_up_saved = false) {
    const GradientArgs all{dy, dx, dweights, uses_up_saved};
    const Workspace workspace(context, schedule.backward_workspace_bytes(args(), all, context));
    schedule.backward(args(), all, workspace.context());
  }

  /// The float64 sum of y * dy, after a step along `direction` in the tensor of that gradient.
  [[nodiscard]] double loss(std::size_t gradient, const Values& direction, double step) const {
    std::size_t next = 0;
    const auto moved = [&](const Tensor& tensor) {
      Values values = tensor.values();
      for (std::size_t i = 0; next == gradient && i < values.size(); ++i) {
        values[i] += step * direction[i];
      }
      ++next;
      return values;
    };
    std::vector<Values> inputs(network.inputs.size());
    std::ranges::transform(network.inputs, inputs.begin(), moved);
    std::vector<reference::Inputs> sets;
    sets.reserve(network.parameters.size());
    for (const auto& [weight, bias, gamma, beta, mean, var] : network.parameters) {
      sets.push_back({{},
                      moved(weight),
                      moved(bias),
                      {},
                      moved(gamma),
                      moved(beta),
                      mean.values(),
                      var.values()});
    }
    const auto values = reference::evaluate(network.graph, network.shape, inputs, sets);
    double total = 0;
    for (std::size_t i = 0; i < dy.size(); ++i) {
      total += dot(values[network.graph.outputs[i]], output_gradients[i].values());
    }
    return total;
  }

  NetworkCase network;
  Context context;
  TrainingSchedule schedule;
  std::vector<Tensor> gradients;  ///< Of each input, then four of each set of weights.
  std::vector<Tensor> output_gradients;
  std::vector<Workspace> blocks;
  std::vector<Signal> x, dy;
  std::vector<MutableSignal> y, dx;
  std::vector<LayerWeights> weights;
  std::vector<LayerGradients> dweights;
  std::vector<void*> saved;
};

TEST_P(OnEveryBackend, ANetworksGradientsMatchFiniteDifferences) {
  Random random(static_cast<std::uint64_t>(GetParam()));
  for (int round = 0; round < 25; ++round) {
    SCOPED_TRACE(round);
    const auto [graph, lengths] = random_graph(random, {4, 30, true});
    TrainingCase training(graph, {2, lengths}, context());
    training.forward();
    training.backward(round % 2 == 0);
    for (std::size_t i = 0; i < training.gradients.size(); ++i) {
      const Tensor& gradient = training.gradients[i];
      if (!gradient.present()) continue;
      const Values found = gradient.values();
      Values direction(found.size());
      for (double& value : direction) value = random.uniform(-1, 1);
      constexpr double step = 1e-7;
      const double slope =
          (training.loss(i, direction, step) - training.loss(i, direction, -step)) / (2 * step);
      EXPECT_NEAR(dot(found, direction), slope, 1e-3 * (1 + std::sqrt(dot(found, found)))) << i;
      EXPECT_TRUE(gradient.gaps_untouched());
    }
  }
}

TEST_P(OnEveryBackend, TheBackwardPassNeedsOnlyWhatIsKept) {
  Graph graph;
  const int x = graph.add(Graph::Input{4});
  const int residual = graph.add(Graph::Input{4});
  const Layer layer{
      4, 4, 3, 1, 1, 1, Norm::batch, 1e-5, {}, Activation::relu(), Activation::relu()};
  graph.outputs = {graph.add(Graph::Conv{layer, x, residual})};
  TrainingCase training(graph, {2, {1500, 1500}}, context());
  EXPECT_TRUE(training.schedule.keeps_input(0));
  EXPECT_FALSE(training.schedule.keeps_input(1) || training.schedule.keeps_output(0));
  training.forward();
  training.backward();
  const Values first = training.gradients[0].values();
  training.x[1] = {};
  training.y[0] = {};
  training.backward();
  EXPECT_EQ(training.gradients[0].values(), first);

  training.x[0] = {};
  EXPECT_THROW(training.backward(), Error);
  EXPECT_THROW(training.forward(), Error);
}

TEST_P(OnEveryBackend, TrainingRefusesWhatItWasNotScheduledFor) {
  const Graph graph = splice_graph(4);
  TrainingCase training(graph, {1, {10001}}, context());
  const TrainingNetwork network(graph);
  const TrainingGoals frozen{{true}, std::vector(training.weights.size(), false)};
  EXPECT_THROW(static_cast<void>(network.schedule({0, {10001}}, frozen, context())), Error);
  EXPECT_THROW(static_cast<void>(network.schedule({1, {10000}}, frozen, context())), Error);
  EXPECT_THROW(static_cast<void>(network.schedule({1, {10001}}, {}, context())), Error);
  EXPECT_THROW(training.schedule.forward(training.args(), context()), Error);  // No workspace.
  training.schedule = network.schedule({1, {10001}}, frozen, context());
  training.saved.resize(training.schedule.saved_bytes().size());
  EXPECT_THROW(training.backward(), Error);
}

TEST(Training, PhiloxGivesItsPublishedAnswer) {
  const training::Quad words =
      training::philox(0x299f31d0a4093822, 0x85a308d3243f6a88, 0x0370734413198a2e);
  EXPECT_EQ(std::to_array(words.at),
            (std::array<std::uint32_t, 4>{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

}  // namespace
}  // namespace atrous::test
