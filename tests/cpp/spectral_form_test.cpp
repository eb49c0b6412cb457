// The CPU's spectral form, and the inputs for which it must give way to the direct one.
#include "cpu/spectral_form.hpp"

#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "cpu/convolution.hpp"
#include "cpu/instruction_sets.hpp"
#include "support/block.hpp"
#include "support/cpu_job.hpp"

namespace atrous::test {
namespace {

constexpr double nan = std::numeric_limits<double>::quiet_NaN();
constexpr double inf = std::numeric_limits<double>::infinity();
constexpr int64_t channels = 16;
constexpr int64_t length = 1051;

Block spectral_block(const Problem& problem, bool irregular = false) {
  for (const Backend backend : available_backends(Device::cpu)) {
    const auto convolution = cpu::Convolution(cpu::forward_job(
        *cpu::find_microkernels(backend), problem, cpu::plain_source(problem), {}, nullptr));
    EXPECT_TRUE(std::holds_alternative<cpu::SpectralForm>(convolution.form())) << name_of(backend);
  }
  return Block(problem, 0, irregular);
}

Block bare_convolution(int64_t kernel_size = 21, int64_t batch = 1, int64_t positions = length) {
  Problem problem = same_length({batch, channels, positions, kernel_size, 3}, Norm::none);
  problem.pre = {};
  Block block = spectral_block(problem);
  block.bias = block.residual = {};
  return block;
}

/// The sums that a form hands to its epilogue, shaped like y.
template <class Form>
Values sums_of(const Form& form, Block& block) {
  const Problem& problem = block.problem;
  Values sums(block.y.size(), nan);
  const auto keep = [&](int64_t /*index*/, const cpu::Tile& tile, int64_t first,
                        const cpu::ChannelSums& rows) {
    for (int64_t i = 0; i < rows.channels * tile.samples.size; ++i) {
      const auto [channel, sample] = std::div(i, tile.samples.size);
      const int64_t row = (tile.samples.first + sample) * problem.out_channels + first + channel;
      std::copy_n(rows.data + channel * rows.channel_stride + sample * tile.positions.size,
                  tile.positions.size, &sums[row * problem.output_length() + tile.positions.first]);
    }
  };
  const Workspace workspace({}, form.workspace_floats() * sizeof(float));
  form.run(block.weight.array(), static_cast<float*>(workspace.context().workspace), {keep, {}},
           {});
  return sums;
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

TEST_P(OnEveryBackend, EverySpectralPlanMatchesTheOracle) {
  for (std::uint64_t seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int64_t segment = cpu::min_fourier_length << seed % 6;
    const int64_t taps = random.between(1, std::min<int64_t>(segment, 24));
    const int64_t dilation = random.pick({1, 1, 2, 3, 7});
    Problem problem = same_length(
        {random.between(1, 3), random.between(1, 20), random.between(1, 150), taps, dilation},
        Norm::none);
    problem.out_channels = random.between(1, 70);
    problem.pad_left = random.between(0, (taps - 1) * dilation);
    problem.pad_right = (taps - 1) * dilation - problem.pad_left;
    Block block(problem, seed, true);
    block.bias = block.residual = {};
    const cpu::SpectralPlan plan{
        .length = segment,
        .tile_size = random.between(1, 6) * (segment - taps + 1) * dilation,
        .task_tiles = random.between(1, 4),
        .block_channels = 32,
        .round_channels = random.pick({32, 64, 96})};
    EXPECT_TRUE(is_close(sums_of(cpu::SpectralForm(job_of(block, GetParam()), plan), block),
                         reference::forward(problem, block.inputs()).y, 2e-6));
  }
}

TEST_P(OnEveryBackend, SpectraMatchTheOracleInBothDirectionsAndEveryType) {
  for (const auto& [inputs, outputs, type] :
       {std::tuple{37, 17, DataType::f16}, std::tuple{17, 67, DataType::f32},
        std::tuple{17, 19, DataType::bf16}}) {
    Problem problem = same_length({2, inputs, 300, 31, 2}, Norm::batch, type);
    problem.out_channels = outputs;
    problem.pad_left = 0;
    spectral_block(problem, true).expect_correct(context());
  }
  spectral_block(same_length({11, channels, 93, 20, 1})).expect_correct(context());
}

TEST_P(OnEveryBackend, ASpikeSendsOnlyItsOwnTileToTheDirectForm) {
  // Rows this short share a task.
  constexpr int64_t positions = 130;
  Block block = bare_convolution(21, 8, positions);
  const cpu::ConvJob job = job_of(block, GetParam());
  const cpu::SpectralForm form(job, {64, 132, 4, 32, 32});
  const Values plain = sums_of(form, block);
  block.x.set((channels + 5) * positions + 77, 1e4);
  const Values spiked = sums_of(form, block);
  const Values direct = sums_of(cpu::DirectForm(job), block);
  const auto sample = [](const Values& values, int64_t index) {
    const auto start = values.begin() + index * channels * positions;
    return Values(start, start + channels * positions);
  };
  for (int64_t i = 0; i < block.problem.batch; ++i) {
    EXPECT_EQ(sample(spiked, i) == sample(direct, i), i == 1);
    EXPECT_EQ(sample(spiked, i) == sample(plain, i), i != 1);
  }
}

TEST_P(OnEveryBackend, SpectraAreAsAccurateAsDirectSumsAndHaveNoGain) {
  Block block = bare_convolution();
  const Values expected = reference::forward(block.problem, block.inputs()).y;
  const auto dot = [](const Values& a, const Values& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  };
  const auto errors_of = [&](const auto& form) {
    Values errors = sums_of(form, block);
    std::ranges::transform(errors, expected, errors.begin(), std::minus{});
    return errors;
  };
  const cpu::ConvJob job = job_of(block, GetParam());
  const Values direct = errors_of(cpu::DirectForm(job));
  for (const int64_t segment : {32, 64, 128}) {
    const Values errors =
        errors_of(cpu::SpectralForm(job, {segment, 3 * (segment - 20), 1, 32, 32}));
    EXPECT_LT(std::sqrt(dot(errors, errors) / dot(direct, direct)), 1.25);
    // A gain would add up over a network's layers.
    EXPECT_LT(std::abs(dot(errors, expected) / dot(expected, expected)), 0x1p-24);
  }
}

TEST_P(OnEveryBackend, ALouderFutureChangesCausalOutputsOnlyWithinRounding) {
  constexpr int64_t now = 500;
  Problem problem = bare_convolution().problem;
  problem.pad_left += std::exchange(problem.pad_right, 0);
  const auto past_with = [&](double gain) {
    Block block = spectral_block(problem);
    block.bias = block.residual = {};
    const Values x = block.x.values();
    for (int64_t i = 0; i < block.x.size(); ++i)
      block.x.set(i, i % length < now ? x[i] : gain * x[i]);
    block.run_forward(context());
    Values y = block.y.values();
    for (int64_t i = 0; i < block.y.size(); ++i) y[i] = i % length < now ? y[i] : 0;
    return y;
  };
  const Values past = past_with(1);
  for (const double gain : {0.0, 8.0, 16.0, 32.0, 64.0, 1e6, inf}) {
    EXPECT_TRUE(is_close(past_with(gain), past, 1e-5)) << gain;
  }
}

TEST_P(OnEveryBackend, OutputsThatReadOnlyPaddingAreExactlyZero) {
  for (int64_t Problem::* side : {&Problem::pad_left, &Problem::pad_right}) {
    Problem problem = bare_convolution().problem;
    problem.*side = 61;
    Block block(problem);
    block.bias = block.residual = {};
    expect_each_output_right(block, context());
  }
}

TEST_P(OnEveryBackend, SpectraLeaveInfinitiesAndNanInTheirPlaces) {
  for (const int64_t kernel_size : {20, 21}) {
    for (const double value : {inf, -inf, nan}) {
      Block block = bare_convolution(kernel_size);
      for (const int64_t position : {0, 200, 603, 1050}) block.x.set(length + position, value);
      expect_each_output_right(block, context());
    }
  }
  Block block = bare_convolution();
  block.weight.set(10, inf);  // A middle tap, which never reads padding.
  expect_each_output_right(block, context());
}

TEST_P(OnEveryBackend, SpectraLoseNothingBesideLargeValues) {
  // Half of the outputs near a large value meet it only with a weight of zero.
  Block quiet = bare_convolution();
  for (int64_t i = 0; i < quiet.weight.size(); ++i) {
    if (i % 21 % 2 == 1 || i % 21 == 20) quiet.weight.set(i, 0);
  }

  Block spikes = quiet;
  for (const int64_t position : {200, 603}) spikes.x.set(position, 1e6);
  expect_each_output_right(spikes, context());

  Block step = quiet;
  for (int64_t position = 500; position < length; ++position) step.x.set(position, 1e6);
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
  for (const int64_t position : {200, 603}) impulses.x.set(position, 0.3);
  expect_each_output_right(impulses, context());
}

TEST_P(OnEveryBackend, SpectraNeitherOverflowNorUnderflowWhereProductsDoNot) {
  Block large_x = bare_convolution();
  for (int64_t i = 0; i < large_x.x.size(); ++i) large_x.x.set(i, i % 2 == 0 ? 3e38 : -3e38);
  large_x.weight.assign(Values(large_x.weight.size(), 1e-30));
  expect_each_output_right(large_x, context());

  Block large_weights = bare_convolution();
  large_weights.x.assign(Values(large_weights.x.size(), 0x1p-100));
  large_weights.weight.assign(Values(large_weights.weight.size(), 0x1p127));
  expect_each_output_right(large_weights, context());

  Block small_x = bare_convolution();
  for (int64_t i = 0; i < small_x.x.size(); ++i)
    small_x.x.set(i, static_cast<double>(i % 7) * 0x1p-147);
  small_x.weight.assign(Values(small_x.weight.size(), 0x1p100));
  expect_each_output_right(small_x, context());
}

}  // namespace
}  // namespace atrous::test
