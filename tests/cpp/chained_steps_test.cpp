// Chains with activations, scales and masks between their layers, run in the emulators.
#include <set>

#include "graph/plan.hpp"
#include "support/chain_emulator.hpp"
#include "support/network_case.hpp"
#include "support/wide_emulator.hpp"

namespace atrous::test {
namespace {

using Kind = Activation::Kind;

/// Adds layers that keep 16 channels and the length.
struct Builder {
  Graph graph;

  int input(int64_t channels = 16) { return graph.add(Graph::Input{channels}); }
  int activate(int x, Kind kind) { return graph.add(Graph::Activate{x, {kind, 0.3F}}); }
  int conv(int x, int64_t dilation = 1) {
    return graph.add(Graph::Conv{{16, 16, 3, dilation, dilation, dilation}, x});
  }

  /// The jobs of a call whose results match the oracle's. It must need no other launch.
  std::vector<chain::Job> run_as_chains(int output, const std::vector<int64_t>& lengths) {
    graph.outputs = {output};
    const ChainEmulator chains({.multiprocessors = 132});
    const WideEmulator hopper(132, &chains);
    NetworkCase network(graph, {2, lengths});
    network.kernels = &hopper;
    network.expect_correct({});
    EXPECT_EQ(graph::Plan(graph::compile(graph), network.shape, {}, hopper).launches.size(),
              chains.jobs().size());
    return chains.jobs();
  }
};

TEST(ChainedSteps, RandomGraphsMatchTheOracle) {
  std::set<std::pair<char, chain::Pointwise::Kind>> seen;
  std::set<Kind> activations;
  for (std::uint64_t seed = 0; seed < 2000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const bool is_large = seed % 16 == 0;
    const auto [graph, lengths] =
        random_graph(random, {is_large ? 70 : 6, is_large ? 250 : 1200, true, true});
    const auto program = graph::compile(graph);
    if (!program->chained) continue;
    const ChainEmulator chains({random.pick({1, 7, 132}), random.pick({0.01F, 12.5F})});
    const WideEmulator hopper(132, &chains);
    const DataType type = random.pick({DataType::f32, DataType::f32, DataType::f16});
    NetworkCase network(graph, {random.between(1, 2), lengths, type}, seed);
    network.kernels = &hopper;
    network.expect_correct({});

    for (const chain::Job& job : chains.jobs()) {
      if (!job.has_pointwise) continue;
      for (const auto& own : std::span(job.pointwise.of_steps, job.step_count)) {
        for (int i = own.pre; i < own.end; ++i) {
          const chain::Pointwise& operation = job.pointwise.list[i];
          seen.emplace((i >= own.mid) + (i >= own.post), operation.kind);
          activations.insert(operation.activation.kind);
        }
      }
    }
  }
  EXPECT_EQ(seen.size(), 9U) << "each kind in each place";
  EXPECT_EQ(activations.size(), 9U);
}

TEST(ChainedSteps, EachActivationIsChainedBeforeALayerAfterItAndAfterItsSum) {
  for (int number = 1; number <= static_cast<int>(Kind::snake); ++number) {
    const auto kind = static_cast<Kind>(number);
    Builder net;
    const int x = net.input();
    const int inner = net.conv(net.activate(net.graph.add(Graph::Normalize{x}), kind));
    const int sum = net.graph.add(Graph::Sum{x, net.activate(net.conv(inner), kind)});
    EXPECT_FALSE(net.run_as_chains(net.activate(sum, kind), {500}).empty());
  }
}

TEST(ChainedSteps, AnActivationBetweenTwoLayersGoesWithTheSecond) {
  Builder net;
  const int y = net.conv(net.activate(net.conv(net.input()), Kind::silu));
  const chain::Job job = net.run_as_chains(y, {100}).at(0);
  ASSERT_EQ(job.step_count, 2);
  EXPECT_TRUE(job.steps[0].leaves_sums);
  EXPECT_TRUE(job.pointwise.of_steps[1].fades);
}

TEST(ChainedSteps, MoreOfThemThanAJobHoldsAreCut) {
  Builder net;
  int x = net.input();
  const int mask = net.input(1);
  for (int level = 0; level < 11; ++level) {
    const int branch = net.graph.add(Graph::Scale{net.activate(net.conv(x, 2), Kind::elu), 0.5F});
    x = net.graph.add(Graph::Product{net.graph.add(Graph::Sum{x, branch}), mask});
  }
  EXPECT_GE(net.run_as_chains(x, {700, 700}).size(), 2U);
}

TEST(ChainedSteps, APadBeforeASigmoidIsNotTheLayersOwn) {
  Builder net;
  const int padded = net.graph.add(Graph::Pad{net.input(), 2, 3});
  net.graph.outputs = {net.conv(net.conv(net.activate(padded, Kind::sigmoid)))};
  const ChainEmulator chains({.multiprocessors = 132});
  const WideEmulator hopper(132, &chains);
  NetworkCase network(net.graph, {1, {40}});
  network.kernels = &hopper;
  network.expect_correct({});
  EXPECT_TRUE(chains.jobs().at(0).has_pointwise);
}

TEST(ChainedSteps, CallsWithoutChainsRunThemAsPasses) {
  Builder net;
  net.graph.outputs = {net.conv(net.activate(net.conv(net.input()), Kind::gelu))};
  const auto program = graph::compile(net.graph);
  const ChainEmulator chains({.multiprocessors = 132});
  const auto is_chained = [&](const NetworkShape& shape, const NetworkKernels& kernels) {
    return graph::Plan(program, shape, {}, kernels).program == program->chained;
  };
  EXPECT_TRUE(is_chained({2, {50}}, WideEmulator(132, &chains)));
  EXPECT_FALSE(is_chained({2, {50}}, WideEmulator(132)));
  EXPECT_FALSE(is_chained({2, {50}, DataType::f32, false}, WideEmulator(132, &chains)));
  EXPECT_FALSE(is_chained({1, {1 << 28}}, WideEmulator(132, &chains)));
}

TEST(ChainedSteps, LongKernelsIn16BitsTakeTheWideKernel) {
  const auto is_chained = [](int64_t taps, DataType type) {
    Builder net;
    int x = net.input(64);
    for (int i = 0; i < 6; ++i) {
      const Graph::Conv conv{{64, 64, taps, 1, taps / 2, taps / 2}, net.activate(x, Kind::gelu)};
      x = net.graph.add(Graph::Sum{x, net.graph.add(conv)});
    }
    net.graph.outputs = {x};
    const auto program = graph::compile(net.graph);
    const ChainEmulator chains({.multiprocessors = 132});
    const WideEmulator hopper(132, &chains);
    return graph::Plan(program, {32, {8192}, type}, {}, hopper).program == program->chained;
  };
  EXPECT_TRUE(is_chained(3, DataType::f16));
  EXPECT_TRUE(is_chained(41, DataType::f32));
  EXPECT_FALSE(is_chained(41, DataType::f16));
}

TEST(ChainedSteps, LayersThatNoChainJoinsTakeTheWideKernel) {
  Builder net;
  int x = net.input();
  for (int i = 0; i < 3; ++i) {
    x = net.conv(
        net.graph.add(Graph::Pad{net.activate(x, Kind::elu), 2, 0, Graph::Pad::Mode::reflect}));
  }
  net.graph.outputs = {x};
  const auto program = graph::compile(net.graph);
  EXPECT_FALSE(program->chained);
  EXPECT_TRUE(program->wide->layers.empty());
}

}  // namespace
}  // namespace atrous::test
