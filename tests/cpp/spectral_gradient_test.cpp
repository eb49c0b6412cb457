// The spectral form of the CPU's weight gradient, and the inputs that it must refuse.
#include <cmath>

#include "cpu/spectral_weight_gradient.hpp"
#include "support/block.hpp"
#include "support/cpu_job.hpp"

namespace atrous::test {
namespace {

bool writes_dweight(Block& block, Backend backend, const cpu::SpectralGradientPlan& plan) {
  const cpu::ConvJob job = job_of(block, backend);
  const cpu::ConvInput dy{.signal = block.dy.signal(),
                          .type = block.problem.type,
                          .length = block.problem.output_length()};
  WorkspaceCarver measure;
  const cpu::SpectralWeightGradient unplaced(job, dy, plan, measure);
  const Workspace workspace({}, measure.used());
  WorkspaceCarver carver(workspace.context().workspace);
  return cpu::SpectralWeightGradient(job, dy, plan, carver).run(block.dweight.array(), {});
}

Values expected_dweight(const Block& block) {
  const reference::Inputs inputs = block.inputs();
  const reference::Forward forward = reference::forward(block.problem, inputs);
  return reference::backward(block.problem, inputs, forward, block.dy.values()).dweight;
}

TEST_P(OnEveryBackend, EverySpectralGradientPlanMatchesTheOracle) {
  int refusals = 0;  // In a block of a few weights, a tap can be small by chance.
  for (std::uint64_t seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int64_t segment = cpu::min_fourier_length << seed % 6;
    const int64_t taps = random.between(2, std::min<int64_t>(segment, 24));
    const int64_t dilation = random.pick({1, 1, 2, 3, 7});
    const int64_t span = (taps - 1) * dilation;
    Problem problem = same_length(
        {random.between(1, 3), random.between(2, 40), span + random.between(20, 150), taps,
         dilation},
        Norm::none, random.pick({DataType::f32, DataType::f32, DataType::f16, DataType::bf16}));
    problem.out_channels = random.between(2, 40);
    problem.pad_left = random.between(0, span);
    problem.pad_right = random.between(0, span);
    Block block(problem, seed, true);
    const bool is_written =
        writes_dweight(block, GetParam(),
                       {.length = segment,
                        .tile_size = random.between(1, 20) * (segment * dilation - span),
                        .share_tiles = random.between(1, 4),
                        .block_channels = random.pick({16, 32}),
                        .block_outputs = random.pick({16, 32, 48})});
    refusals += !is_written;
    if (!is_written) continue;
    const DataType type = block.dweight.type();
    EXPECT_TRUE(is_close(block.dweight.values(), expected_dweight(block),
                         type == DataType::f32 ? 2e-6 : tolerance(type)));
  }
  EXPECT_LE(refusals, 3);
}

TEST_P(OnEveryBackend, AValueThatNoTapPairsWithDyLeavesTheWeightGradientExact) {
  constexpr int64_t length = 2500;
  for (const double value : {0.0, 1e6, HUGE_VAL, std::nan("")}) {
    SCOPED_TRACE(value);
    Problem problem = same_length({1, 16, length, 21, 1}, Norm::none);
    problem.pre = {};
    Block block(problem);
    block.residual = block.dresidual = {};
    // As behind a mask. The taps reach 10 positions.
    for (int64_t i = 0; i < block.dy.size(); ++i) {
      if (std::abs(i % length - 1000) <= 10) block.dy.set(i, 0);
    }
    block.x.set(3 * length + 1000, value);
    const auto plan = cpu::plan_spectral_gradient(job_of(block, GetParam()));
    ASSERT_TRUE(plan);
    EXPECT_EQ(writes_dweight(block, GetParam(), plan.value_or(cpu::SpectralGradientPlan{})),
              value == 0);
    block.run_backward(context());
    EXPECT_TRUE(is_close(block.dweight.values(), expected_dweight(block), 2e-6));
  }
}

TEST_P(OnEveryBackend, ImpulsesGiveAWeightGradientWithExactZeros) {
  Block block(same_length({1, 16, 2500, 21, 1}, Norm::none));
  block.residual = block.dresidual = {};
  for (Tensor* tensor : {&block.x, &block.dy}) tensor->assign(Values(tensor->size()));
  block.x.set(1003, 2);
  block.dy.set(1000, 3);
  block.run_backward(context());
  EXPECT_EQ(block.dweight.values(), expected_dweight(block));
}

}  // namespace
}  // namespace atrous::test
