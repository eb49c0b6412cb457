// The wide kernel's plans, run in an emulator.
#include <cmath>

#include "graph/plan.hpp"
#include "support/network_case.hpp"
#include "support/wide_emulator.hpp"

namespace atrous::test {
namespace {

using Kind = Activation::Kind;

NetworkCase random_case(std::uint64_t seed, GraphLimits limits) {
  Random random(seed);
  const auto [graph, lengths] = random_graph(random, limits);
  const DataType type = random.pick({DataType::f32, DataType::f32, DataType::f16, DataType::bf16});
  return {graph, {.batch = random.between(1, 3), .lengths = lengths, .type = type}, seed};
}

TEST(Wide, RandomGraphsMatchTheOracle) {
  std::size_t jobs = 0;
  for (std::uint64_t seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const WideEmulator emulator(seed % 2 == 0 ? 1 : 132);
    const bool is_large = seed % 10 < 2;
    NetworkCase network = random_case(seed, {is_large ? 80 : 12, is_large ? 60 : 200, true});
    if (seed % 3 == 0) network.inputs[0].set(network.inputs[0].size() / 2, NAN);
    network.kernels = &emulator;
    network.expect_correct({});
    jobs += emulator.jobs().size();
  }
  EXPECT_GT(jobs, 200);
}

TEST(Wide, TilesOfManyShortSamplesMatchTheOracle) {
  int layers = 0;
  int maps = 0;
  for (std::uint64_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto [graph, lengths] = random_graph(random, {8, 20, true});
    const WideEmulator emulator(1);
    NetworkCase network(graph, {random.between(5, 20), lengths}, seed);
    network.kernels = &emulator;
    network.expect_correct({});
    for (const wide::Job& job : emulator.jobs())
      (job.multiplies ? layers : maps) += job.spans_samples;
  }
  EXPECT_GT(std::min(layers, maps), 50);
}

/// A residual unit of a codec: x + conv(snake(conv(snake(x)))).
int add_unit(Graph& graph, int x, int64_t channels) {
  int y = x;
  for (const int64_t taps : {7, 1}) {
    y = graph.add(Graph::Activate{y, {Kind::snake, 0}});
    y = graph.add(Graph::Conv{{channels, channels, taps, 1, taps / 2, taps / 2}, y});
  }
  return graph.add(Graph::Sum{x, y});
}

TEST(Wide, EachLayerOfACodecIsOneLaunchAndStoresAtMostTwoTensors) {
  Graph graph;
  const Layer up{.in_channels = 24,
                 .out_channels = 16,
                 .kernel_size = 8,
                 .pad_left = 2,
                 .pad_right = 2,
                 .stride = 4,
                 .form = Layer::Form::transposed};
  const int x = graph.add(Graph::Conv{up, graph.add(Graph::Input{24})});
  const int y = graph.add(
      Graph::Pad{add_unit(graph, add_unit(graph, x, 16), 16), 2, 1, Graph::Pad::Mode::reflect});
  graph.outputs = {graph.add(
      Graph::Conv{{.in_channels = 16, .out_channels = 3, .kernel_size = 5, .stride = 2}, y})};
  const WideEmulator emulator(132);
  NetworkCase network(graph, {2, {50}});
  network.kernels = &emulator;
  network.expect_correct({});

  std::vector<int> transfers;
  for (const wide::Job& job : emulator.jobs()) transfers.push_back(job.transfer_count);
  // The first launch blocks the input. A unit's second layer also fetches its residual.
  EXPECT_EQ(transfers, (std::vector{2, 2, 1, 3, 1, 2, 1}));
}

TEST(Wide, ShortResidualBlocksAndHeadsStayWithTheLayerKernel) {
  const auto is_wide = [](Layer layer, bool adds_x) {
    layer.pre = Activation::relu();
    const Graph graph{
        {Graph::Input{layer.in_channels}, Graph::Conv{layer, 0}, Graph::Sum{1, adds_x ? 0 : 1}},
        {2}};
    return graph::compile(graph)->wide != nullptr;
  };
  EXPECT_TRUE(is_wide({128, 128, 3}, false));
  EXPECT_FALSE(is_wide({128, 128, 3}, true));
  EXPECT_TRUE(is_wide({512, 512, 3}, true));
  EXPECT_FALSE(is_wide({512, 3, 1}, false));
}

TEST(Wide, CallsThatItCannotTakeUseTheLayerKernel) {
  Graph graph;
  graph.outputs = {add_unit(graph, graph.add(Graph::Input{16}), 16)};
  const auto program = graph::compile(graph);
  const WideEmulator emulator(132);
  const auto is_wide = [&](const NetworkShape& shape) {
    return graph::Plan(program, shape, {}, emulator).program == program->wide;
  };
  EXPECT_TRUE(is_wide({2, {50}}));
  EXPECT_FALSE(is_wide({2, {50}, DataType::f32, false}));
  EXPECT_FALSE(is_wide({1, {int64_t{1} << 31}}));
  EXPECT_FALSE(is_wide({int64_t{1} << 26, {50}}));
}

}  // namespace
}  // namespace atrous::test
