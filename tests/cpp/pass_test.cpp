#include <cmath>
#include <deque>
#include <limits>

#include "pass_activations.hpp"
#include "pass_kernels.hpp"
#include "reference/passes.hpp"
#include "support/harness.hpp"

namespace atrous::test {
namespace {

using pass::Statistics;
using Kind = Activation::Kind;
using StepKind = pass::Step::Kind;

constexpr int cases = 120;

/// Draws the parts of a pass, and owns their memory.
class Draw : public Random {
 public:
  using Random::Random;

  DataType any_type() {
    return pick({DataType::f32, DataType::f32, DataType::f16, DataType::bf16});
  }

  Tensor& blank(const pass::Values& like, int64_t channels, int64_t length) {
    const int64_t to_aligned = -length & 7;
    const Gaps gaps =
        coin() ? Gaps{0, to_aligned, 0} : Gaps{between(0, 9), between(0, 3), between(0, 5)};
    return tensors_.emplace_back(like.type, like.batch, channels, length, gaps);
  }

  Signal signal(const pass::Values& like, int64_t channels, int64_t length) {
    Tensor& tensor = blank(like, channels, length);
    fill(tensor, -3, 3);
    return tensor.signal();
  }

  Array array(int64_t size, double low, double high) {
    Tensor& tensor = tensors_.emplace_back(any_type(), 1, 1, size, Gaps{.front = between(0, 1)});
    fill(tensor, low, high);
    return tensor.array();
  }

  Array optional_array(int64_t size) { return between(0, 3) == 0 ? Array{} : array(size, -2, 2); }

  LayerWeights norm(int64_t channels, bool is_running) {
    LayerWeights weights{.gamma = optional_array(channels), .beta = optional_array(channels)};
    if (is_running) {
      weights.running_mean = array(channels, -1, 1);
      weights.running_var = array(channels, 0.5, 4);
    }
    return weights;
  }

  int64_t groups(int64_t channels) {
    int64_t count = coin() ? 1 : between(1, channels);
    while (channels % count != 0) ++count;
    return count;
  }

  pass::Steps steps(const pass::Values& shape) {
    pass::Steps steps{static_cast<int>(coin() ? between(0, 2) : between(0, pass::max_steps))};
    for (int i = 0; i < steps.count; ++i) steps.list[i] = step(shape);
    return steps;
  }

  /// Short rows of many channels, or rows of several tiles. Leaves x to the caller.
  pass::Values shape() {
    pass::Values values{.batch = between(1, 3), .type = any_type()};
    values.length = between(1, pick<int64_t>({4, 40, 300, 1200, 9000}));
    values.channels = between(1, std::min<int64_t>(150, 1 + 9000 / values.batch / values.length));
    values.steps = steps(values);
    return values;
  }

  pass::Values values() {
    pass::Values values = shape();
    values.x = signal(values, values.channels, values.length);
    return values;
  }

 private:
  Activation activation(Kind last) {
    return {static_cast<Kind>(between(0, static_cast<int>(last))), pick({0.F, 0.25F, 1.F})};
  }

  const pass::Moments* moments(int64_t count) {
    std::vector<pass::Moments>& table = moments_.emplace_back(count);
    for (pass::Moments& entry : table) {
      entry = {static_cast<float>(uniform(-1, 1)), static_cast<float>(uniform(0.5, 1.5))};
    }
    return table.data();
  }

  pass::Step step(const pass::Values& shape) {
    pass::Step step{.kind = static_cast<StepKind>(between(0, 1) * between(0, 4))};
    if (step.kind == StepKind::activate) {
      step.activation = activation(Kind::snake);
      step.shares_weights = between(0, 3) == 0;
      const int64_t size = step.shares_weights ? 1 : shape.channels;
      step.weights = {.weight = array(size, -1.5, 1.5), .beta = array(size, 0.8, 2)};
    } else if (step.kind == StepKind::scale) {
      step.factor = static_cast<float>(uniform(-2, 2));
      step.offset = static_cast<float>(uniform(-1, 1));
    } else if (step.kind == StepKind::normalize) {
      step.statistics = static_cast<Statistics>(between(0, 4));
      step.groups = groups(shape.channels);
      step.eps = 0.25F;
      step.weights = norm(shape.channels, step.statistics == Statistics::running);
      step.moments = moments(shape.batch * std::max(shape.channels, shape.length));
    } else {
      if (coin()) step.activation = activation(Kind::sigmoid);
      step.is_stretched = between(0, 3) == 0;
      const bool is_one_channel = between(0, 3) == 0;
      step.operand =
          signal(shape, is_one_channel ? 1 : shape.channels, step.is_stretched ? 1 : shape.length);
      if (is_one_channel) step.operand.channel_stride = 0;
    }
    return step;
  }

  std::deque<Tensor> tensors_;
  std::deque<std::vector<pass::Moments>> moments_;
};

class Passes : public OnEveryBackend {
 protected:
  static const PassKernels& kernels() { return pass_kernels(GetParam()); }

  template <class Check>
  static void for_each_case(Check check) {
    for (int seed = 0; seed < cases && !HasFailure(); ++seed) {
      SCOPED_TRACE(testing::Message() << "seed " << seed);
      Draw draw(seed);
      check(draw);
    }
  }

  static void expect_result(const Tensor& result, const Values& expected) {
    EXPECT_TRUE(is_close(result.values(), expected, tolerance(result.type())));
    EXPECT_TRUE(result.gaps_untouched());
  }

  static void check_map(Draw& draw, pass::Map map) {
    Tensor& result =
        draw.blank(map.values, map.spread.phases * map.values.channels, map.spread.length);
    map.result = result.signal();
    kernels().map(map, context());
    expect_result(result, reference::map(map));
  }

  static reference::Measured measured(pass::Measure measure, std::size_t count) {
    std::vector<pass::Moments> moments(count);
    measure.moments = moments.data();
    kernels().measure(measure, Workspace(context(), kernels().workspace_bytes(measure)).context());
    reference::Measured result;
    for (const pass::Moments& entry : moments) {
      result.means.push_back(entry.mean);
      result.inv_stds.push_back(entry.inv_std);
    }
    return result;
  }
};

TEST_P(Passes, MapsApplyTheirSteps) {
  for_each_case([](Draw& draw) {
    const pass::Values values = draw.values();
    check_map(draw, {.values = values, .spread = {.length = values.length}});
  });
}

TEST_P(Passes, MapsPadAndSpread) {
  for_each_case([](Draw& draw) {
    const pass::Values values = draw.values();
    pass::Spread spread{.padding = static_cast<pass::Padding>(draw.between(0, 3)),
                        .stride = draw.pick<int64_t>({1, 1, 2, 3, 4, 5, 8, 10, 37, 320})};
    const int64_t reach = std::min(values.length - 1, draw.pick<int64_t>({3, 50, 3000}));
    spread.first = draw.between(-reach, reach / 4);
    const int64_t span = values.length - 1 + draw.between(0, reach) - spread.first;
    spread.spacing = draw.pick<int64_t>({1, 1, 1, 2, 3, 700});
    spread.phases = std::min(1 + span / spread.spacing,
                             draw.coin() ? spread.stride : draw.between(1, spread.stride + 1));
    spread.length = 1 + (span - (spread.phases - 1) * spread.spacing) / spread.stride;
    check_map(draw, {.values = values, .spread = spread});
  });
}

TEST_P(Passes, MapsMergePhases) {
  for_each_case([](Draw& draw) {
    pass::Values values = draw.shape();
    pass::Merge merge{.count = draw.pick<int64_t>({2, 2, 3, 4, 5, 8, 10, 37, 320})};
    merge.first = draw.between(0, 2 * merge.count);
    const int64_t columns = 1 + (values.length - 1 + merge.first) / merge.count;
    if (draw.coin()) {
      merge.rest_phase = draw.between(1, merge.count - 1);
      merge.rest = draw.signal(values, (merge.count - merge.rest_phase) * values.channels, columns);
    }
    const int64_t phases = merge.rest_phase == 0 ? merge.count : merge.rest_phase;
    values.x = draw.signal(values, phases * values.channels, columns);
    check_map(draw, {.values = values, .merge = merge, .spread = {.length = values.length}});
  });
}

TEST_P(Passes, FiltersMatchTheReference) {
  for_each_case([](Draw& draw) {
    pass::Filter filter{.values = draw.values(),
                        .kernel_size = draw.pick<int64_t>({1, 2, 3, 3, 3, 4, 7, 31}),
                        .dilation = draw.pick<int64_t>({1, 1, 2, 3, 8, 128, 4096}),
                        .stride = draw.pick<int64_t>({1, 1, 1, 2, 3, 40})};
    pass::Values after = filter.values;
    filter.first = -draw.between(0, (filter.kernel_size - 1) * filter.dilation);
    filter.length = after.length = 1 + (after.length + draw.between(-1, 3)) / filter.stride;
    filter.weight = draw.array(after.channels * filter.kernel_size, -0.7, 0.7);
    filter.bias = draw.optional_array(after.channels);
    filter.after = draw.steps(after);
    Tensor& result = draw.blank(after, after.channels, after.length);
    filter.result = result.signal();
    kernels().filter(filter, context());
    expect_result(result, reference::filter(filter));
  });
}

TEST_P(Passes, SoftmaxMatchesTheReference) {
  for_each_case([](Draw& draw) {
    pass::Softmax softmax{.values = draw.values(), .is_log = draw.coin()};
    Tensor& result = draw.blank(softmax.values, softmax.values.channels, softmax.values.length);
    softmax.result = result.signal();
    kernels().softmax(softmax, context());
    expect_result(result, reference::softmax(softmax));
  });
}

TEST_P(Passes, MomentsMatchTheReference) {
  for_each_case([](Draw& draw) {
    pass::Measure measure{
        .values = draw.values(),
        .statistics = draw.pick({Statistics::batch, Statistics::group, Statistics::position}),
        .eps = 0.01F};
    measure.groups = draw.groups(measure.values.channels);
    const reference::Measured expected = reference::measure(measure);
    const reference::Measured actual = measured(measure, expected.means.size());
    EXPECT_TRUE(is_close(actual.means, expected.means, tolerance(DataType::f32)));
    EXPECT_TRUE(is_close(actual.inv_stds, expected.inv_stds, tolerance(DataType::f32)));
  });
}

TEST_P(Passes, MomentsSurviveALargeMeanAndIgnoreTheSamplesPlace) {
  constexpr int64_t channels = 21;
  constexpr int64_t length = 4001;
  Tensor x(DataType::f32, 2, channels, length);
  Random random(0);
  for (int64_t i = 0; i < channels * length; ++i) {
    const double value = i == 0 ? 1e4 + 300 : 1e4 + random.uniform(-2, 2);
    x.set(i, value);
    x.set(channels * length + i, value);
  }
  for (const Statistics statistics : {Statistics::group, Statistics::position}) {
    const pass::Measure measure{{2, channels, length, DataType::f32, x.signal()}, statistics};
    const reference::Measured expected = reference::measure(measure);
    const reference::Measured actual = measured(measure, expected.means.size());
    EXPECT_TRUE(is_close(actual.means, expected.means, 1e-7));
    EXPECT_TRUE(is_close(actual.inv_stds, expected.inv_stds, 1e-6));
    for (const Values& table : {actual.means, actual.inv_stds}) {
      const auto second = table.begin() + std::ssize(table) / 2;
      EXPECT_TRUE(std::equal(table.begin(), second, second));
    }
  }
}

TEST_P(Passes, DerivedWeightsMatchTheReference) {
  for_each_case([](Draw& draw) {
    std::vector<pass::Derivation> jobs(draw.between(1, 3));
    std::deque<Tensor> weights;
    std::deque<Tensor> biases;
    for (pass::Derivation& job : jobs) {
      job.period = draw.pick<int64_t>({1, 2, 3, 8, 40});
      job.kernel_size = job.period * draw.between(1, 3) + draw.between(0, job.period - 1);
      job.in_channels = draw.between(1, 90);
      job.out_channels = draw.between(1, 1 + 5000 / job.in_channels / job.kernel_size);
      job.is_transposed = draw.coin();
      job.first_phase = draw.coin() ? 0 : draw.between(0, job.period - 1);
      job.phases = job.period - job.first_phase;
      job.taps = job.kernel_size / job.period;
      job.source = draw.array(job.in_channels * job.out_channels * job.kernel_size, -1, 1);
      job.source_bias = draw.optional_array(job.out_channels);
      job.norm = draw.norm(job.out_channels, draw.coin());
      job.eps = 0.25F;
      const int64_t size = job.phases * job.out_channels * job.in_channels * job.taps;
      job.weight = weights.emplace_back(draw.any_type(), size).array();
      const int64_t outputs = job.out_channels * (job.is_transposed ? job.phases : 1);
      job.bias = static_cast<float*>(biases.emplace_back(DataType::f32, outputs).array().data);
    }
    kernels().derive(jobs, context());
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      const reference::Derived expected = reference::derive(jobs[i]);
      expect_result(weights[i], expected.weight);
      expect_result(biases[i], expected.bias);
    }
  });
}

/// Floats of every exponent and both signs, with more of those near 1.
Values all_magnitudes() {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  Values values{0, infinity, -infinity, std::nan("")};
  Random random(0);
  for (int i = 0; i < 4000; ++i) {
    const double exponent = i % 2 == 0 ? random.uniform(-3, 4) : random.uniform(-100, 127);
    values.push_back(static_cast<float>(std::exp2(exponent) * random.pick({-1, 1})));
  }
  return values;
}

TEST_P(Passes, ActivationsAreAccurateAtEveryMagnitude) {
  const Values inputs = all_magnitudes();
  const int64_t length = std::ssize(inputs);
  Tensor x(DataType::f32, length);
  Tensor y(DataType::f32, length);
  Tensor half(DataType::f32, 1);
  x.assign(inputs);
  half.set(0, 0.5);
  pass::Map map{.values = {1, 1, length, DataType::f32, x.signal(), {1}},
                .spread = {.length = length},
                .result = y.signal()};
  for (int kind = 0; kind <= static_cast<int>(Kind::snake); ++kind) {
    map.values.steps.list[0] = {.activation = {static_cast<Kind>(kind), 0.5F},
                                .weights = {.weight = half.array(), .beta = half.array()}};
    kernels().map(map, context());
    const Values expected = reference::map(map);
    const Values actual = y.values();
    for (int64_t i = 0; i < length; ++i) {
      // A tail that is tiny beside its input needs no relative accuracy: PyTorch's has none.
      const double floor = std::isnan(inputs[i]) ? 0 : std::min(std::abs(inputs[i]), 1.) / 2;
      ASSERT_TRUE(is_close({actual[i]}, {expected[i]}, 4e-7, floor))
          << "kind " << kind << " of " << inputs[i];
    }
  }
}

TEST(PassActivations, DerivativesMatchDifferences) {
  constexpr double step = 1e-6;
  constexpr double weight = 0.7;
  constexpr double beta = 1.3;
  for (int kind = 0; kind <= static_cast<int>(Kind::snake); ++kind) {
    const Activation activation{static_cast<Kind>(kind), 0.5F};
    for (const double x : {-2., -0.5, 0.25, 3.}) {
      const auto difference = [&](double dx, double dweight, double dbeta) {
        return (pass::exact_value(activation, x + dx, weight + dweight, beta + dbeta) -
                pass::exact_value(activation, x - dx, weight - dweight, beta - dbeta)) /
               step;
      };
      const auto check = [&](auto function) {
        EXPECT_NEAR(function.gradient(x, 2.), difference(step, 0, 0), 1e-7) << "kind " << kind;
        if constexpr (requires { function.weight_gradient(x, x); }) {
          EXPECT_NEAR(function.weight_gradient(x, 2), difference(0, step, 0), 1e-7);
        }
        if constexpr (requires { function.beta_gradient(x, x); }) {
          EXPECT_NEAR(function.beta_gradient(x, 2), difference(0, 0, step), 1e-7);
        }
      };
      pass::with_definition<pass::ExactMath<double>>(activation, weight,
                                                     pass::snake_gain(activation, beta), check);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Passes,
                         testing::Values(Backend::cpu_portable, Backend::cpu_avx2,
                                         Backend::cpu_avx512));

}  // namespace
}  // namespace atrous::test
