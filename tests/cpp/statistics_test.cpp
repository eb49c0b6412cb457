#include <cmath>

#include "support/block.hpp"

namespace atrous::test {
namespace {

Block one_channel(Norm norm) {
  Block block(same_length({1, 1, 4, 1, 1}, norm));
  block.x.assign({1, 2, 3, 4});
  block.running_mean.assign({0});
  block.running_var.assign({1});
  return block;
}

Values moments_of(Block& block, const Context& context) {
  Values moments(2 * block.problem.in_channels, -1);
  const Workspace workspace(context, forward_workspace_bytes(block.problem, context));
  batch_moments(block.problem, block.x.signal(), moments.data(), workspace.context());
  return moments;
}

TEST_P(OnEveryBackend, NormalisesWithTheBiasedVarianceAndStoresTheUnbiased) {
  Block block = one_channel(Norm::batch);
  block.run_forward(context());
  EXPECT_FLOAT_EQ(block.saved_norm[0].mean, 2.5);
  EXPECT_FLOAT_EQ(block.saved_norm[0].inv_std, 1 / std::sqrt(1.25001F));
  EXPECT_NEAR(block.running_mean.values()[0], 0.25, 1e-7);
  EXPECT_NEAR(block.running_var.values()[0], 1.0666667, 1e-6);
  EXPECT_EQ(block.batches_tracked, 1);
}

TEST_P(OnEveryBackend, NoMomentumGivesTheCumulativeAverage) {
  Block block = one_channel(Norm::batch);
  block.momentum.reset();
  block.run_forward(context());
  block.x.assign({2, 4, 6, 8});
  block.run_forward(context());
  EXPECT_NEAR(block.running_mean.values()[0], (2.5 + 5) / 2, 1e-6);
  EXPECT_NEAR(block.running_var.values()[0], (5.0 / 3 + 20.0 / 3) / 2, 1e-6);
  EXPECT_EQ(block.batches_tracked, 2);
}

TEST_P(OnEveryBackend, RunningStatisticsAreOnlyRead) {
  Block block = one_channel(Norm::running);
  block.run_forward(context());
  EXPECT_EQ(block.running_mean.values(), Values{0});
  EXPECT_EQ(block.running_var.values(), Values{1});
  EXPECT_EQ(block.batches_tracked, 0);
}

TEST_P(OnEveryBackend, BatchStatisticsNeedNoBuffers) {
  Block block(same_length({2, 3, 40, 3, 1}));
  block.running_mean = block.running_var = {};
  block.saved_norm = std::vector<ChannelNorm>();
  block.run_forward(context());
  EXPECT_TRUE(
      is_close(block.y.values(), reference::forward(block.problem, block.inputs()).y, 1e-5));
}

TEST_P(OnEveryBackend, AnEmptyBatchKeepsStatisticsAndGivesZeroGradients) {
  Block block(same_length({0, 3, 10, 3, 1}));
  block.problem.eps = 0;
  const Block before = block;
  block.run_forward(context());
  block.run_backward(context());
  EXPECT_EQ(block.running_mean.values(), before.running_mean.values());
  EXPECT_EQ(block.running_var.values(), before.running_var.values());
  EXPECT_EQ(block.batches_tracked, 1);
  for (const ChannelNorm& norm : block.saved_norm) {
    EXPECT_TRUE(std::isfinite(norm.mean + norm.scale + norm.shift + norm.inv_std));
  }
  for (const Tensor* gradient : {&block.dweight, &block.dbias, &block.dgamma, &block.dbeta}) {
    EXPECT_EQ(gradient->values(), Values(gradient->size(), 0));
  }
  EXPECT_EQ(moments_of(block, context()), Values(6, 0));
}

TEST_P(OnEveryBackend, ALargeMeanCostsNoAccuracy) {
  Block block(same_length({3, 2, 20001, 3, 1}));
  Random(1).fill(block.x, 1e4 - 2, 1e4 + 2);
  const reference::Forward expected = reference::forward(block.problem, block.inputs());
  const Values moments = moments_of(block, context());
  EXPECT_TRUE(is_close({moments[0], moments[1]}, expected.mean, 1e-10));
  EXPECT_TRUE(is_close({moments[2], moments[3]}, expected.variance, 1e-10));
  block.run_forward(context());
  EXPECT_TRUE(is_close(block.y.values(), expected.y, 1e-6));
}

TEST_P(OnEveryBackend, TheStatisticsGradientCanBeAddedSeparately) {
  Block whole(same_length({3, 2, 37, 3, 2}));
  whole.expect_correct(context());

  Block split = whole;
  const Values moments = moments_of(split, context());
  split.problem.norm = Norm::running;
  split.running_mean.assign({moments[0], moments[1]});
  split.running_var.assign({moments[2], moments[3]});
  split.run_forward(context());
  split.run_backward(context());
  std::vector<float> mean_gradients;
  for (const Tensor* sums : {&split.dbeta, &split.dgamma}) {
    for (const double sum : sums->values())
      mean_gradients.push_back(static_cast<float>(sum / (3 * 37)));
  }
  add_statistics_gradient(
      split.problem,
      {split.x.signal(), split.saved_norm.data(), mean_gradients.data(), split.dx.signal()},
      context());
  EXPECT_TRUE(is_close(split.dx.values(), whole.dx.values(), 1e-5));
}

}  // namespace
}  // namespace atrous::test
