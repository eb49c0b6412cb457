// The CPU's paired form, and the inputs for which it must give way to the direct one.
#include "cpu/paired_form.hpp"

#include <cmath>
#include <limits>

#include "cpu/instruction_sets.hpp"
#include "support/block.hpp"

namespace atrous::test {
namespace {

constexpr double nan = std::numeric_limits<double>::quiet_NaN();
constexpr double inf = std::numeric_limits<double>::infinity();
constexpr int64_t channels = 16;
constexpr int64_t length = 2051;

cpu::ConvShape shape_of(const Problem& problem) {
  return {problem.batch, problem.in_channels, problem.out_channels, problem.output_length(), false};
}

Block paired_block(const Problem& problem, bool irregular = false) {
  EXPECT_TRUE(
      cpu::PairedForm::is_faster(cpu::forward_input(problem, {}, nullptr), shape_of(problem)));
  return Block(problem, 0, irregular);
}

Block bare_convolution(int64_t kernel_size = 21) {
  Problem problem = same_length({1, channels, length, kernel_size, 3}, Norm::none);
  problem.pre = {};
  Block block = paired_block(problem);
  block.bias = block.residual = {};
  return block;
}

/// Judges each output by its own terms, so that a large neighbour excuses nothing.
void expect_each_output_right(Block block, const Context& context) {
  block.run_forward(context);
  reference::Inputs inputs = block.inputs();
  const Values expected = reference::forward(block.problem, inputs).y;
  for (Values* values : {&inputs.x, &inputs.weight}) {
    for (double& value : *values) value = std::abs(value);
  }
  const Values terms = reference::forward(block.problem, inputs).y;
  const Values y = block.y.values();
  for (int64_t i = 0; i < block.y.size(); ++i) {
    const bool is_right =
        std::isfinite(expected[i])
            ? std::abs(y[i] - expected[i]) <= 1e-5 * terms[i]
            : y[i] == expected[i] || (std::isnan(y[i]) && std::isnan(expected[i]));
    ASSERT_TRUE(is_right) << y[i] << " for " << expected[i] << " at " << i;
  }
}

TEST_P(OnEveryBackend, PairsMatchTheOracleAtEveryKindOfDilation) {
  for (const int64_t dilation : {1, 2, 3, 4, 8, 11, 16, 25}) {
    const int64_t kernel_size = 20 + dilation % 3;
    const Shape shape{1, channels, std::max(length, 170 * dilation + 1), kernel_size, dilation};
    paired_block(same_length(shape)).expect_correct(context());
  }
}

TEST_P(OnEveryBackend, PairsMatchTheOracleWithAnyChannelsPaddingStridesAndType) {
  for (const auto& [inputs, outputs, type] :
       {std::tuple{37, 17, DataType::f16}, std::tuple{17, 131, DataType::f32},
        std::tuple{17, 19, DataType::bf16}}) {
    Problem problem = same_length({2, inputs, 500, 21, 1}, Norm::batch, type);
    problem.out_channels = outputs;
    problem.pad_left = 0;
    problem.pad_right = 601;
    paired_block(problem, true).expect_correct(context());
  }
  paired_block(same_length({11, channels, 193, 20, 1})).expect_correct(context());
}

TEST_P(OnEveryBackend, UnpaddedRowsArePairedThoughShorterThanTheSpan) {
  Problem problem = same_length({11, channels, 1193, 21, 50});
  problem.pad_left = problem.pad_right = 0;
  paired_block(problem).expect_correct(context());
}

TEST_P(OnEveryBackend, OrdinaryInputIsPairedAndASpikeIsNot) {
  Block block = bare_convolution();
  const cpu::Tile tile{{0, 1}, {0, 300}};
  const cpu::PairedForm form(*cpu::find_microkernels(GetParam()),
                             cpu::forward_input(block.problem, block.x.signal(), nullptr),
                             shape_of(block.problem), tile);
  std::vector<float> packed(form.packed_count());
  form.pack_weights(block.weight.array(), packed.data(), context());
  EXPECT_TRUE(form.is_accurate(tile, packed.data()));
  expect_each_output_right(block, context());
  block.x.set(5 * length + 329, 1e4);  // The last position that the tile reads.
  EXPECT_FALSE(form.is_accurate(tile, packed.data()));
}

TEST_P(OnEveryBackend, PairsLeaveInfinitiesAndNanInTheirPlaces) {
  for (const int64_t kernel_size : {20, 21}) {
    for (const double value : {inf, -inf, nan}) {
      Block block = bare_convolution(kernel_size);
      for (const int64_t position : {0, 700, 1303, 2050}) block.x.set(length + position, value);
      expect_each_output_right(block, context());
    }
  }
  Block block = bare_convolution();
  block.weight.set(10, inf);  // A middle tap, which never reads padding.
  expect_each_output_right(block, context());
}

TEST_P(OnEveryBackend, PairsLoseNothingBesideLargeValues) {
  // Half of the outputs near a large value meet it only with a weight of zero.
  Block quiet = bare_convolution();
  for (int64_t i = 0; i < quiet.weight.size(); ++i) {
    if (i % 21 % 2 == 1 || i % 21 == 20) quiet.weight.set(i, 0);
  }

  Block spikes = quiet;
  for (const int64_t position : {700, 1303}) spikes.x.set(position, 1e6);
  expect_each_output_right(spikes, context());

  Block step = quiet;
  for (int64_t position = 1000; position < length; ++position) step.x.set(position, 1e6);
  expect_each_output_right(step, context());

  // A channel that is large everywhere, but has small weights, must not hide the spikes.
  Block hidden = spikes;
  for (int64_t position = 0; position < length; ++position) hidden.x.set(length + position, 1e6);
  for (int64_t i = 0; i < hidden.weight.size(); ++i) {
    if (i / 21 % channels == 1) hidden.weight.set(i, 1e-7);
  }
  expect_each_output_right(hidden, context());

  Block impulses = quiet;
  impulses.x.assign(Values(impulses.x.size(), 0));
  for (const int64_t position : {700, 1303}) impulses.x.set(position, 0.3);
  expect_each_output_right(impulses, context());
}

TEST_P(OnEveryBackend, PairsDoNotOverflowWhereProductsDoNot) {
  Block large_x = bare_convolution();
  for (int64_t i = 0; i < large_x.x.size(); ++i) large_x.x.set(i, i % 2 == 0 ? 3e38 : -3e38);
  large_x.weight.assign(Values(large_x.weight.size(), 1e-30));
  expect_each_output_right(large_x, context());

  Block large_weights = bare_convolution();
  large_weights.x.assign(Values(large_weights.x.size(), 0x1p-100));
  large_weights.weight.assign(Values(large_weights.weight.size(), 0x1p127));
  expect_each_output_right(large_weights, context());
}

}  // namespace
}  // namespace atrous::test
