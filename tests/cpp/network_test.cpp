#include <algorithm>
#include <cmath>
#include <functional>
#include <string>

#include "graph/arena.hpp"
#include "graph/ranges.hpp"
#include "support/network_case.hpp"

namespace atrous::test {
namespace {

NetworkCase random_case(std::uint64_t seed) {
  Random random(seed);
  const auto [graph, lengths] = random_graph(random, {.has_all_nodes = seed % 3 > 0});
  const DataType type = random.pick({DataType::f32, DataType::f32, DataType::f16, DataType::bf16});
  return {graph, {.batch = random.between(1, 3), .lengths = lengths, .type = type}, seed};
}

std::string complaint(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no complaint";
}

constexpr Layer three_taps{.in_channels = 2, .out_channels = 2, .kernel_size = 3};

TEST_P(OnEveryBackend, RandomGraphsMatchTheOracle) {
  for (std::uint64_t seed = 0; seed < 500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    random_case(seed).expect_correct(context());
  }
}

TEST_P(OnEveryBackend, ANanSpreadsThroughAGraphAsInTheOracle) {
  for (std::uint64_t seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    NetworkCase network = random_case(seed);
    for (Tensor& x : network.inputs) x.set(Random(seed).between(0, x.size() - 1), NAN);
    network.expect_correct(context());
  }
}

TEST_P(OnEveryBackend, ASampleGivesTheSameBitsAnywhereInANetworksBatch) {
  for (std::uint64_t seed = 0; seed < 50; ++seed) {
    NetworkCase network = random_case(seed);
    const auto rotated = [&](const Tensor& tensor) {
      Values values = tensor.values();
      std::rotate(values.begin(), values.begin() + tensor.size() / network.shape.batch,
                  values.end());
      return values;
    };
    network.run(context());
    const Values expected = rotated(network.outputs[0]);
    for (Tensor& x : network.inputs) x.assign(rotated(x));
    network.run(context());
    EXPECT_EQ(network.outputs[0].values(), expected) << seed;
  }
}

TEST(Network, ALargeBatchRunsSampleBySample) {
  // Two inputs, a derived weight, and an output that is a copy.
  const Layer halving{.in_channels = 2, .out_channels = 2, .kernel_size = 4, .stride = 2};
  const Graph graph{{Graph::Input{2}, Graph::Input{1}, Graph::Product{0, 1},
                     Graph::Conv{three_taps, 2}, Graph::Conv{halving, 3}, Graph::Crop{3, 5, 7}},
                    {4, 5}};
  for (const DataType type : {DataType::f32, DataType::bf16}) {
    const int64_t length = 40'000 / size_of(type);
    const NetworkShape shape{65, {length, length}, type};
    EXPECT_EQ(Network(graph).schedule(shape, {}).workspace_bytes(), 0);
    NetworkCase(graph, shape).expect_correct({});
  }
  EXPECT_EQ(Network(profile_graph()).schedule({512, {2114}}, {}).workspace_bytes(), 0);
}

TEST_P(OnEveryBackend, ACropMayKeepOnlyOutputsOfPadding) {
  Layer layer = three_taps;
  layer.pad_left = layer.pad_right = 20;
  for (const auto& crop : {Graph::Crop{1, 0, 40}, Graph::Crop{1, 40, 0}}) {
    NetworkCase({{Graph::Input{2}, Graph::Conv{layer, 0}, crop}, {2}}, {2, {5}})
        .expect_correct(context());
  }
}

TEST(Network, ACropShrinksEveryLayerBeforeIt) {
  const graph::Program program(splice_graph());
  const graph::Ranges ranges(program, std::vector<int64_t>{15000});
  double flops = 0;
  for (const graph::Operation& operation : program.operations) {
    ASSERT_TRUE(operation.layer) << "each sum is a layer's residual";
    const Layer& layer = program.layer_of(operation);
    flops += static_cast<double>(2 * layer.in_channels * layer.out_channels * layer.kernel_size *
                                 ranges.needed(operation.result).size());
  }
  EXPECT_NEAR(flops * 32 / 660e9, 0.77, 0.01);  // The share of a batch without the crop.
}

TEST(Network, TheWorkspaceHoldsOnlyLiveTensorsAndGrowsLinearly) {
  const Network network(splice_graph());
  for (const int64_t length : {15000, 150000}) {
    const auto trunk_bytes = static_cast<std::size_t>(length) * 8 * 32 * sizeof(float);
    EXPECT_LT(network.schedule({8, {length}}, {}).workspace_bytes(), 5 * trunk_bytes);
  }
}

TEST(Network, AnArenaReusesGaps) {
  graph::Arena arena;
  const std::size_t first = arena.take(1000);
  const std::size_t second = arena.take(1);
  arena.release(first);
  EXPECT_EQ(arena.take(2000), second + graph::Arena::alignment);
  EXPECT_EQ(arena.take(600), first);
  EXPECT_EQ(arena.size(), second + graph::Arena::alignment + 2048);
}

TEST(Network, BadGraphsAreRefusedByNode) {
  const auto complaint_about = [](const Graph::Node& node, const std::vector<int>& outputs = {2}) {
    return complaint([&] { Network({{Graph::Input{2}, Graph::Input{3}, node}, outputs}); });
  };
  Layer trained = three_taps;
  trained.norm = Norm::batch;
  Layer undilated = three_taps;
  undilated.dilation = 0;
  EXPECT_EQ(complaint_about(Graph::Input{0}),
            "node 2: an input needs at least 1 channel, but has 0");
  EXPECT_EQ(complaint_about(Graph::Sum{0, 2}), "node 2: tensor 2 does not exist yet");
  EXPECT_EQ(complaint_about(Graph::Sum{0, 1}),
            "node 2: the second term has 3 channels, but must have 2");
  EXPECT_EQ(complaint_about(Graph::Conv{three_taps, 1}),
            "node 2: x has 3 channels, but must have 2");
  EXPECT_EQ(complaint_about(Graph::Conv{three_taps, 0, 1}),
            "node 2: the residual has 3 channels, but must have 2");
  EXPECT_EQ(complaint_about(Graph::Conv{trained, 0}),
            "node 2: inference takes no batch statistics");
  EXPECT_EQ(complaint_about(Graph::Conv{undilated, 0}),
            "node 2: dilation must be at least 1, but is 0");
  EXPECT_TRUE(complaint_about(Graph::Crop{0, -1, 0}).starts_with("node 2: a crop must be 0 to"));
  EXPECT_EQ(complaint_about(Graph::Channels{1, 2, 2}),
            "node 2: x has 3 channels, so not 2 from channel 2");
  EXPECT_EQ(complaint_about(Graph::Normalize{1, graph::Statistics::group, 2}),
            "node 2: 3 channels do not make 2 equal groups");
  EXPECT_EQ(complaint_about(Graph::Activate{0, {Activation::Kind{99}}}),
            "node 2: there is no kind of activation 99");
  EXPECT_EQ(complaint_about(Graph::Sum{0, 0}, {}), "the graph has no outputs");
  EXPECT_EQ(complaint_about(Graph::Sum{0, 0}, {-1}), "output 0: tensor -1 does not exist yet");
}

TEST(Network, ShapesThatDoNotFitAreRefusedByNode) {
  const Network network(
      {{Graph::Input{2}, Graph::Input{2}, Graph::Conv{three_taps, 0, 1}, Graph::Crop{2, 1, 1}},
       {3}});
  const auto complaint_about = [&](const NetworkShape& shape) {
    return complaint([&] { static_cast<void>(network.schedule(shape, {})); });
  };
  EXPECT_EQ(complaint_about({1, {5, 3}}), "no complaint");
  EXPECT_EQ(complaint_about({1, {5}}), "the network has 2 inputs, but the shape has 1 lengths");
  EXPECT_EQ(complaint_about({1, {5, 4}}),
            "node 2: the residual has length 4, but must have length 3");
  EXPECT_EQ(complaint_about({1, {2, 1}}),
            "node 2: the padded length, 2, is less than the dilated kernel's span, 3");
  EXPECT_EQ(complaint_about({1, {4, 2}}), "node 3: a crop of 1 and 1 leaves nothing of length 2");
  EXPECT_TRUE(complaint_about({1, {0, 2}}).starts_with("node 0: a length must be 1 to"));
  EXPECT_TRUE(complaint_about({-1, {5, 3}}).starts_with("batch must be 0 to"));
  EXPECT_EQ(complaint_about({1LL << 40, {1LL << 39, (1LL << 39) - 2}}),
            "the network's tensors are too large");
}

TEST(Network, ARefusedRunWritesNothing) {
  const Graph graph{{Graph::Input{2}, Graph::Conv{three_taps, 0}, Graph::Conv{three_taps, 1}},
                    {1, 2}};
  NetworkCase tensors(graph, {1, {9}});
  const Schedule schedule = Network(graph).schedule(tensors.shape, {});
  const Workspace workspace({}, schedule.workspace_bytes());
  Tensor first(DataType::f32, 1, 2, 7);
  Tensor second(DataType::f32, 1, 2, 5);
  const Tensor untouched = first;
  const std::vector<Signal> x{tensors.inputs[0].signal()};
  const std::vector y{first.signal(), second.signal()};
  const LayerWeights good{.weight = tensors.parameters[0].weight.array()};
  const std::vector weights{good, good};
  const auto complaint_about = [&](const NetworkArgs& args) {
    return complaint([&] { schedule.run(args, workspace.context()); });
  };
  EXPECT_EQ(complaint_about({x, std::vector{good, LayerWeights{}}, y}),
            "set of weights 1: weight is missing");
  EXPECT_EQ(complaint_about({x, std::vector{good}, y}),
            "the network takes 2 sets of weights, but got 1");
  EXPECT_EQ(complaint_about({std::vector{Signal{}}, weights, y}), "input 0 is missing");
  EXPECT_EQ(complaint_about({x, weights, std::vector{y[0], y[0]}}),
            "output 1 must not overlap an input or another output");
  EXPECT_TRUE(complaint([&] { schedule.run({x, weights, y}, {}); }).starts_with("the workspace"));
  EXPECT_EQ(first.bytes(), untouched.bytes());
  EXPECT_EQ(complaint_about({x, weights, y}), "no complaint");
}

}  // namespace
}  // namespace atrous::test
