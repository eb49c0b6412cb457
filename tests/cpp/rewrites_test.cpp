// The blocks of real networks make no more trips through memory than they must.
#include <gtest/gtest.h>

#include <string>

#include "graph/program.hpp"

namespace atrous::test {
namespace {

using graph::Statistics;
using Kind = Activation::Kind;

/// Builds a graph in which each node reads the one before it.
class Stack {
 public:
  Stack() { graph_.add(Graph::Input{64}); }

  [[nodiscard]] int top() const { return static_cast<int>(graph_.nodes.size()) - 1; }

  Stack& then(const Graph::Node& node) {
    graph_.add(node);
    return *this;
  }
  Stack& conv(int64_t kernel_size, int64_t stride = 1, Layer::Form form = Layer::Form::dense) {
    const Layer layer{.in_channels = 64,
                      .out_channels = 64,
                      .kernel_size = kernel_size,
                      .stride = stride,
                      .form = form};
    return then(Graph::Conv{layer, top()});
  }
  Stack& activate(Kind kind) { return then(Graph::Activate{top(), {kind, 0}}); }
  Stack& norm(Statistics statistics) { return then(Graph::Normalize{top(), statistics}); }
  Stack& add(int other) { return then(Graph::Sum{other, top()}); }

  /// A word for each operation.
  std::string launches() {
    graph_.outputs = {top()};
    std::string words;
    for (const graph::Operation& operation : graph::Program(graph_).operations) {
      constexpr std::array ends{"map ", "filter ", "measure ", "softmax "};
      words += operation.layer ? "layer " : ends.at(operation.pass.end.index());
    }
    return words;
  }

 private:
  Graph graph_;
};

TEST(Rewrites, ALayerTakesTheNormSumAndRelusAfterIt) {
  Stack block;
  block.conv(1).norm(Statistics::running).activate(Kind::leaky_relu);
  block.conv(1).norm(Statistics::running).add(0).activate(Kind::leaky_relu);
  EXPECT_EQ(block.launches(), "layer layer ");
}

TEST(Rewrites, UnevenPhasesBothTakeTheNorm) {
  EXPECT_EQ(Stack().conv(7, 2).norm(Statistics::running).activate(Kind::leaky_relu).launches(),
            "map layer layer ");
  EXPECT_EQ(Stack().conv(3, 2).launches(), "map layer ");
}

TEST(Rewrites, ASpreadTakesTheActivationAndThePad) {
  Stack down;
  down.activate(Kind::elu).then(Graph::Pad{1, 2, 1, Graph::Pad::Mode::reflect}).conv(4, 2);
  EXPECT_EQ(down.launches(), "map layer ");
}

TEST(Rewrites, AMergeTakesTheCropAndTheActivation) {
  Stack up;
  up.activate(Kind::leaky_relu).conv(8, 4, Layer::Form::transposed).then(Graph::Crop{2, 0, 4});
  EXPECT_EQ(up.activate(Kind::snake).launches(), "layer map ");
}

TEST(Rewrites, AGateIsOnePass) {
  Stack gate;
  gate.then(Graph::Channels{0, 0, 32}).activate(Kind::tanh);
  gate.then(Graph::Channels{0, 32, 32}).activate(Kind::sigmoid);
  EXPECT_EQ(gate.then(Graph::Product{2, 4}).launches(), "map ");
}

TEST(Rewrites, ADepthwiseLayerTakesTheStepsAroundIt) {
  Stack block;
  block.activate(Kind::prelu).norm(Statistics::group).conv(3, 1, Layer::Form::depthwise);
  EXPECT_EQ(block.activate(Kind::prelu).launches(), "measure filter ");
}

}  // namespace
}  // namespace atrous::test
