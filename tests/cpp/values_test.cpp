// Inputs whose right result is exact: impulses, zeros, NaNs and infinities.
#include <cmath>
#include <limits>

#include "support/block.hpp"

namespace atrous::test {
namespace {

constexpr double nan = std::numeric_limits<double>::quiet_NaN();
constexpr double inf = std::numeric_limits<double>::infinity();

Block bare_convolution(const Problem& problem, const Values& x, const Values& weight) {
  Block block(problem);
  block.bias = block.residual = {};
  block.x.assign(x);
  block.weight.assign(weight);
  return block;
}

TEST_P(OnEveryBackend, AnImpulseShowsEachTapInItsPlace) {
  Block block =
      bare_convolution(same_length({1, 1, 7, 3, 2}, Norm::none), {0, 0, 0, 1, 0, 0, 0}, {1, 2, 3});
  block.run_forward(context());
  EXPECT_EQ(block.y.values(), (Values{0, 3, 0, 2, 0, 1, 0}));
}

TEST_P(OnEveryBackend, PaddingIsZeroAfterTheActivation) {
  Block block = bare_convolution(same_length({1, 1, 3, 3, 1}, Norm::running), {4, 5, 6}, {1, 1, 1});
  block.gamma.assign({0});
  block.beta.assign({2});
  block.run_forward(context());
  EXPECT_EQ(block.y.values(), (Values{4, 6, 4}));
}

TEST_P(OnEveryBackend, ReluKeepsNanAndZeroesMinusInfinity) {
  for (const DataType type : {DataType::f32, DataType::f16, DataType::bf16}) {
    Block block = bare_convolution(same_length({1, 1, 5, 1, 1}, Norm::none, type),
                                   {nan, -inf, inf, -1, 2}, {1});
    block.run_forward(context());
    EXPECT_TRUE(is_close(block.y.values(), {nan, 0, inf, 0, 2}, 0));
  }
}

TEST_P(OnEveryBackend, ActivationGradientsSelectAsPyTorchDoes) {
  for (Activation Problem::* place : {&Problem::pre, &Problem::mid, &Problem::post}) {
    const auto dx_with = [&](Activation activation) {
      Problem problem = same_length({1, 1, 5, 1, 1}, Norm::none);
      problem.pre = {};
      problem.*place = activation;
      Block block = bare_convolution(problem, {0, -1, -1, nan, 3}, {1});
      block.dy.assign({8, nan, inf, 4, 2});
      block.run_forward(context());
      block.run_backward(context());
      return block.dx.values();
    };
    EXPECT_TRUE(is_close(dx_with(Activation::relu()), {0, 0, 0, 4, 2}, 0));
    EXPECT_TRUE(is_close(dx_with(Activation::leaky_relu(0.5)), {4, nan, inf, 2, 2}, 0));
  }
}

TEST_P(OnEveryBackend, NanReachesOnlyThePositionsWhoseTapsReadIt) {
  for (const int64_t length : {11, 203}) {
    for (const int64_t position : {int64_t{0}, length / 2, length - 1}) {
      Block block(same_length({3, 5, length, 3, 4}, Norm::running));
      block.x.set((5 + 2) * length + position, nan);
      block.run_forward(context());
      const Values y = block.y.values();
      for (int64_t i = 0; i < block.y.size(); ++i) {
        const int64_t distance = std::abs(i % length - position);
        const bool reached = i / (5 * length) == 1 && (distance == 0 || distance == 4);
        ASSERT_EQ(std::isnan(y[i]), reached) << "at " << i;
      }
    }
  }
}

TEST_P(OnEveryBackend, NanStaysOutOfTheValuesThatShareAVectorOrAWordWithIt) {
  for (const DataType type : {DataType::f32, DataType::bf16}) {
    for (const Shape shape :
         {Shape{1, 46, 5, 3, 2}, Shape{1, 10, 35, 3, 2}, Shape{1, 11, 35, 3, 2}}) {
      Problem problem = same_length(shape, Norm::none, type);
      problem.pad_left = problem.pad_right = 0;
      Block in_x(problem);
      in_x.x.set(shape.length - 1, nan);
      in_x.expect_correct(context());
      Block in_weights(problem);
      in_weights.weight.set(shape.channels * shape.kernel_size, nan);
      in_weights.dx = {};
      in_weights.expect_correct(context());
    }
  }
}

TEST_P(OnEveryBackend, GammaMayBeNegativeZeroOrTiny) {
  for (const Norm norm : {Norm::running, Norm::batch}) {
    Block block(same_length({2, 3, 50, 3, 2}, norm));
    block.gamma.assign({-1.5, 0, 1e-6});
    block.beta.assign({0.2, 0.5, 0.7});
    block.expect_correct(context());
  }
}

TEST_P(OnEveryBackend, ExpandedInputsMatchDenseOnes) {
  Block block(same_length({3, 4, 30, 3, 2}));
  block.dy.assign(Values(block.dy.size(), 1));
  block.expect_correct(context());
  const Block dense = block;

  BackwardArgs args = block.backward_args();
  args.dy.batch_stride = args.dy.channel_stride = 0;
  for (int64_t i = block.problem.length; i < block.dy.size(); ++i) block.dy.set(i, nan);
  backward(
      block.problem, args,
      Workspace(context(), backward_workspace_bytes(block.problem, args, context())).context());
  EXPECT_EQ(block.dx.values(), dense.dx.values());
  EXPECT_EQ(block.dweight.values(), dense.dweight.values());
}

TEST_P(OnEveryBackend, HalfTypesRoundToNearestEvenAndOverflowToInfinity) {
  const auto scaled = [&](DataType type, const Values& x, double factor) {
    Problem problem = same_length({1, 1, std::ssize(x), 1, 1}, Norm::none, type);
    problem.pre = {};
    Block block = bare_convolution(problem, x, {factor});
    block.run_forward(context());
    return block.y.values();
  };
  EXPECT_EQ(scaled(DataType::f16, {683, 685, -685, 21824, 21840}, 3),
            (Values{2048, 2056, -2056, 65472, inf}));
  EXPECT_EQ(scaled(DataType::f16, {0x1p-24, 0x3p-24, 0x5p-24, 0x7ffp-24}, 0.5),
            (Values{0, 0x2p-24, 0x2p-24, 0x1p-14}));
  EXPECT_EQ(scaled(DataType::bf16, {87, 89, -89, 0x1p127}, 3), (Values{260, 268, -268, inf}));
}

}  // namespace
}  // namespace atrous::test
