// The CPU's kernels on a derivation's source, against the oracle on what it derives.
#include <algorithm>

#include "cpu/source_kernels.hpp"
#include "reference/passes.hpp"
#include "support/block.hpp"

namespace atrous::test {
namespace {

pass::Derivation random_derivation(Random& random) {
  const int64_t phases = random.pick({1, 2, 3, 4, 5, 8, 13, 20});
  const int64_t taps =
      phases == 1 ? random.pick({1, 3, 15}) : random.between(1, phases < 8 ? 7 : 3);
  int64_t inputs = random.between(1, random.pick({4, 50, 150}));
  int64_t outputs = random.between(1, random.pick({4, 40}));
  if (random.between(0, 9) == 0) {  // The direct form's largest blocks, in one direction.
    inputs = 2;
    outputs = random.between(2100, 2400) / phases;
    if (random.coin()) std::swap(inputs, outputs);
  }
  pass::Derivation whole{.in_channels = inputs,
                         .out_channels = outputs,
                         .kernel_size = taps * phases,
                         .is_transposed = phases > 1 && random.coin(),
                         .period = phases,
                         .phases = phases,
                         .taps = taps,
                         .eps = 0.1F};
  if (phases == 1 || taps == 1 || random.coin()) return whole;
  // One part of a layer whose last phases lack a tap.
  const int64_t longer = random.between(1, phases - 1);
  pass::Derivation part = whole;
  part.kernel_size -= phases - longer;
  part.phases = longer;
  if (random.coin()) return part;
  part.first_phase = longer;
  part.phases = phases - longer;
  --part.taps;
  return part;
}

/// Room for the source, which may have more taps than the layer.
Block block_for(const Problem& problem, const pass::Derivation& source, std::uint64_t seed) {
  Block block(problem, seed, true);
  const int64_t count = source.in_channels * source.out_channels * source.kernel_size;
  for (Tensor* weights : {&block.weight, &block.dweight}) *weights = Tensor(weights->type(), count);
  const double bound = 2 / std::sqrt(problem.in_channels * problem.kernel_size);
  Random(seed).fill(block.weight, -bound, bound);
  return block;
}

Problem random_problem(Random& random, const pass::Derivation& source) {
  const int64_t channels = source.in_channels * (source.is_transposed ? 1 : source.phases);
  const int64_t length = source.in_channels * source.kernel_size > 500 ? 20 : 250;
  Problem problem = same_length(
      {random.between(1, 2), channels, random.between(1, random.pick<int64_t>({6, length})),
       source.taps, random.pick({1, 1, 3, 30})},
      random.pick({Norm::none, Norm::running}),
      random.pick({DataType::f32, DataType::f16, DataType::bf16}));
  problem.out_channels = source.out_channels * (source.is_transposed ? source.phases : 1);
  problem.mid = Activation::leaky_relu(0.3F);
  return problem;
}

TEST_P(OnEveryBackend, PhasesAndFoldedNormsNeedNoDerivedWeights) {
  for (std::uint64_t seed = 0; seed < 120 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    pass::Derivation source = random_derivation(random);
    ASSERT_TRUE(cpu::should_read_source(source, 1));
    const Problem problem = random_problem(random, source);
    Block block = block_for(problem, source, seed);
    source.source = block.weight.array();
    Tensor statistics(DataType::f32, source.out_channels);
    random.fill(statistics, 0.5, 2);
    if (random.coin()) source.source_bias = block.bias.array();
    if (random.coin()) source.norm.running_mean = source.norm.running_var = statistics.array();
    if (random.coin()) source.norm.gamma = source.norm.beta = block.bias.array();

    const Workspace workspace(context(), forward_workspace_bytes(problem, context()));
    cpu::source_kernels(GetParam(), source)
        ->forward(problem, block.forward_args(), workspace.context());
    reference::Inputs inputs = block.inputs();
    const reference::Derived derived = reference::derive(source);
    inputs.weight = derived.weight;
    inputs.bias = derived.bias;
    EXPECT_TRUE(
        is_close(block.y.values(), reference::forward(problem, inputs).y, tolerance(problem.type)));
    EXPECT_TRUE(block.y.gaps_untouched());
  }
}

TEST_P(OnEveryBackend, GradientsGoStraightToTheSource) {
  for (std::uint64_t seed = 0; seed < 120 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    pass::Derivation source = random_derivation(random);
    Problem problem = random_problem(random, source);
    problem.mid = {};
    problem.pad_left += random.between(0, 3);
    problem.pad_right += random.between(0, 3);
    if (random.coin() && source.in_channels < 10) problem.length += 600;  // For several shares.
    if (problem.norm != Norm::none) problem.pre = {};  // Rounding might flip a ReLU.
    Block block = block_for(problem, source, seed);
    block.dbias = Tensor(DataType::f32, source.out_channels);
    source.source = block.weight.array();
    reference::Inputs inputs = block.inputs();
    inputs.weight = reference::derive(source).weight;
    const reference::Gradients expected = reference::backward(
        problem, inputs, reference::forward(problem, inputs), block.dy.values());
    Values dbias(source.out_channels);
    for (std::size_t i = 0; i < expected.dbias.size(); ++i)
      dbias[i % dbias.size()] += expected.dbias[i];

    block.run_forward(context());  // For the norm's table.
    const ConvGradientArgs args{
        .dy = block.dy.signal(),
        .x = block.x.signal(),
        .saved_norm = problem.norm == Norm::none ? nullptr : block.saved_norm.data(),
        .dx = block.dx.signal(),
        .dweight = block.dweight.array(),
        .dbias = block.dbias.array(),
        .dgamma = block.dgamma.array()};
    const auto kernels = cpu::source_kernels(GetParam(), source);
    const Workspace workspace(context(),
                              kernels->conv_gradients_workspace_bytes(problem, args, context()));
    kernels->conv_gradients(problem, args, workspace.context());

    const auto expect = [&](const Tensor& holder, const Values& actual, const Values& wanted) {
      const double allowed = std::max(tolerance(problem.type), tolerance(holder.type()));
      EXPECT_TRUE(is_close(actual, wanted, allowed, 1 + std::sqrt(problem.length) / 4));
      EXPECT_TRUE(holder.gaps_untouched());
    };
    source.source = block.dweight.array();
    expect(block.dweight, reference::derive(source).weight, expected.dweight);
    const auto is_written = [](double value) { return !std::isnan(value); };
    EXPECT_EQ(std::ranges::count_if(block.dweight.values(), is_written), expected.dweight.size());
    expect(block.dx, block.dx.values(), expected.dx);
    expect(block.dbias, block.dbias.values(), dbias);
    if (block.dgamma.present()) expect(block.dgamma, block.dgamma.values(), expected.dgamma);
  }
}

}  // namespace
}  // namespace atrous::test
