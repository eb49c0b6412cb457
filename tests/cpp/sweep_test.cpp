#include <algorithm>

#include "support/block.hpp"

namespace atrous::test {
namespace {

Activation random_activation(Random& random) {
  return Activation::leaky_relu(random.pick({1.F, 1.F, 0.F, 0.1F, 1.5F}));
}

Problem random_problem(Random& random) {
  while (true) {
    Problem problem = same_length({.batch = random.pick({1, 1, 2, 3, 9}),
                                   .channels = random.between(1, random.pick({4, 20, 70})),
                                   .length = random.between(1, random.pick({8, 70, 500})),
                                   .kernel_size = random.pick({1, 2, 3, 3, 4, 7, 11}),
                                   .dilation = random.between(1, random.pick({1, 8, 300}))});
    if (random.coin()) {
      const int64_t span = problem.pad_left + problem.pad_right;
      problem.out_channels = random.between(1, random.pick({4, 20, 70}));
      problem.pad_left = random.between(0, span + 3);
      problem.pad_right = random.between(0, span + 3);
    }
    problem.type = random.pick({DataType::f32, DataType::f32, DataType::f16, DataType::bf16});
    problem.norm = random.pick({Norm::none, Norm::running, Norm::batch});
    for (Activation* f : {&problem.pre, &problem.mid, &problem.post})
      *f = random_activation(random);

    const int64_t positions = problem.batch * std::max(problem.length, problem.output_length());
    const int64_t work =
        positions * (problem.in_channels * problem.kernel_size + 30) * problem.out_channels;
    // The statistics of very few values are too ill-conditioned for one tolerance to fit.
    const bool enough_values = problem.norm != Norm::batch || problem.batch * problem.length >= 6;
    if (problem.output_length() >= 1 && enough_values && work < 1'000'000) return problem;
  }
}

TEST_P(OnEveryBackend, RandomShapesTypesStridesAndOptionsMatchTheOracle) {
  for (std::uint64_t seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Problem problem = random_problem(random);
    Block block(problem, seed, random.coin());
    for (Tensor* optional :
         {&block.bias, &block.residual, &block.gamma, &block.beta, &block.dx, &block.dresidual,
          &block.dweight, &block.dbias, &block.dgamma, &block.dbeta}) {
      if (random.between(0, 3) == 0) *optional = {};
    }
    const bool same_shape =
        problem.in_channels == problem.out_channels && problem.length == problem.output_length();
    block.residual_is_x = same_shape && random.coin();
    block.expect_correct(context());
  }
}

TEST_P(OnEveryBackend, LengthsAroundEveryTileSize) {
  for (const int64_t tile : {4, 16, 24, 32, 48, 64, 192, 384, 1024, 4097, 16384}) {
    for (const int64_t offset : {-3, -2, -1, 0, 1, 2, 3}) {
      Block(same_length({2, 2, tile + offset, 3, 3})).expect_correct(context());
    }
  }
}

TEST_P(OnEveryBackend, DilationsUpToFarBeyondTheLength) {
  for (const int64_t dilation : {191, 192, 193, 700, 4096, 1 << 30}) {
    Block(same_length({1, 3, 5000, 3, dilation})).expect_correct(context());
    Block(same_length({5, 3, 20, 4, dilation})).expect_correct(context());
  }
}

TEST_P(OnEveryBackend, ChannelsAndTapsBeyondOneCacheBlock) {
  for (const Shape shape :
       {Shape{2, 261, 9, 3, 2}, Shape{1, 133, 200, 3, 1}, Shape{1, 2, 450, 401, 1},
        Shape{3, 2, 30, 801, 2}, Shape{1, 19, 420, 41, 25}, Shape{1, 1, 2000, 131, 200}}) {
    Block(same_length(shape)).expect_correct(context());
  }
}

TEST_P(OnEveryBackend, WideShortLayersInEveryType) {
  for (std::uint64_t seed = 0; seed < 40 && !HasFailure(); ++seed) {
    Random random(seed);
    const Shape shape{random.pick({1, 1, 2, 3}), random.between(100, 300),
                      random.pick({1, 1, 2, 3, 5, 11, 17}), random.pick({1, 2, 3, 7}),
                      random.pick({1, 3, 40})};
    Problem problem = same_length(shape, Norm::running,
                                  random.pick({DataType::f32, DataType::f16, DataType::bf16}));
    problem.out_channels = random.between(1, 40);
    Block(problem, seed, true).expect_correct(context());
  }
}

TEST_P(OnEveryBackend, LongSignalsAndLargeBatches) {
  Block(same_length({1, 2, 60001, 2, 500})).expect_correct(context());
  Block(same_length({65537, 2, 3, 3, 1})).expect_correct(context());
}

TEST_P(OnEveryBackend, PaddingWiderThanATile) {
  Problem problem = same_length({2, 3, 5, 3, 2});
  problem.pad_left = 700;
  problem.pad_right = 450;
  Block(problem).expect_correct(context());
}

}  // namespace
}  // namespace atrous::test
