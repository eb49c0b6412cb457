#include "reference/passes.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/elements.hpp"
#include "pass_activations.hpp"

namespace atrous::reference {
namespace {

using cpu::read_or;
using pass::Statistics;
using std::int64_t;
using Kind = pass::Step::Kind;

struct Place {
  int64_t sample;
  int64_t channel;
  int64_t position;
};

template <class Action>
void for_each_place(int64_t batch, int64_t channels, int64_t length, Action action) {
  for (int64_t index = 0; index < batch * channels * length; ++index) {
    action(Place{index / length / channels, index / length % channels, index % length});
  }
}

double read(Signal signal, DataType type, Place at) {
  return cpu::read({signal.data, type}, at.sample * signal.batch_stride +
                                            at.channel * signal.channel_stride + at.position);
}

int64_t moments_index(Statistics statistics, int64_t groups, const pass::Values& shape, Place at) {
  if (statistics == Statistics::batch) return at.channel;
  if (statistics == Statistics::position) return at.sample * shape.length + at.position;
  return at.sample * groups + at.channel / (shape.channels / groups);
}

double scale_of(const LayerWeights& norm, double eps, int64_t index) {
  const bool has_variance = norm.running_var.data != nullptr;
  return read_or(norm.gamma, index, 1) /
         (has_variance ? std::sqrt(cpu::read(norm.running_var, index) + eps) : 1);
}

double normalize(const LayerWeights& norm, double eps, int64_t index, double x) {
  return (x - read_or(norm.running_mean, index, 0)) * scale_of(norm, eps, index) +
         read_or(norm.beta, index, 0);
}

double apply(const pass::Step& step, const pass::Values& shape, Place at, double x) {
  const int64_t index = step.shares_weights ? 0 : at.channel;
  if (step.kind == Kind::scale) return x * step.factor + step.offset;
  if (step.kind == Kind::activate) {
    return pass::exact_value(step.activation, x, read_or(step.weights.weight, index, 1),
                             read_or(step.weights.beta, index, 0));
  }
  if (step.kind == Kind::normalize) {
    if (step.statistics != Statistics::none && step.statistics != Statistics::running) {
      const auto moments = step.moments[moments_index(step.statistics, step.groups, shape, at)];
      x = (x - moments.mean) * moments.inv_std;
    }
    return normalize(step.weights, step.eps, index, x);
  }
  if (step.is_stretched) at.position = 0;
  const double operand = pass::exact_value(step.activation, read(step.operand, shape.type, at));
  return step.kind == Kind::add ? x + operand : x * operand;
}

double apply_steps(const pass::Values& values, Place at, double x) {
  for (int i = 0; i < values.steps.count; ++i) x = apply(values.steps.list[i], values, at, x);
  return x;
}

double value_at(const pass::Values& values, Place at, const pass::Merge& merge = {}) {
  if (at.position < 0 || at.position >= values.length) return 0;
  const int64_t u = at.position + merge.first;
  const bool is_rest = merge.rest.data != nullptr && u % merge.count >= merge.rest_phase;
  const int64_t phase = u % merge.count - (is_rest ? merge.rest_phase : 0);
  const Place source{at.sample, phase * values.channels + at.channel, u / merge.count};
  return apply_steps(values, at, read(is_rest ? merge.rest : values.x, values.type, source));
}

int64_t unpadded(pass::Padding padding, int64_t position, int64_t length) {
  const int64_t nearest = std::clamp<int64_t>(position, 0, length - 1);
  if (padding == pass::Padding::replicate) return nearest;
  if (padding == pass::Padding::reflect) return 2 * nearest - position;
  return padding == pass::Padding::circular ? (position + length) % length : position;
}

}  // namespace

Values map(const pass::Map& map) {
  const pass::Values& values = map.values;
  const pass::Spread& spread = map.spread;
  Values result;
  for_each_place(values.batch, spread.phases * values.channels, spread.length, [&](Place at) {
    const int64_t padded =
        spread.first + at.position * spread.stride + at.channel / values.channels * spread.spacing;
    const int64_t position = unpadded(spread.padding, padded, values.length);
    result.push_back(
        value_at(values, {at.sample, at.channel % values.channels, position}, map.merge));
  });
  return result;
}

Values filter(const pass::Filter& filter) {
  pass::Values after = filter.values;
  after.length = filter.length;
  after.steps = filter.after;
  Values result;
  for_each_place(after.batch, after.channels, after.length, [&](Place at) {
    double sum = read_or(filter.bias, at.channel, 0);
    for (int64_t tap = 0; tap < filter.kernel_size; ++tap) {
      const int64_t position = filter.first + at.position * filter.stride + tap * filter.dilation;
      sum += cpu::read(filter.weight, at.channel * filter.kernel_size + tap) *
             value_at(filter.values, {at.sample, at.channel, position});
    }
    result.push_back(apply_steps(after, at, sum));
  });
  return result;
}

Values softmax(const pass::Softmax& softmax) {
  const pass::Values& values = softmax.values;
  Values result(values.batch * values.channels * values.length);
  for_each_place(values.batch, 1, values.length, [&](Place at) {
    Values column;
    for (; at.channel < values.channels; ++at.channel) column.push_back(value_at(values, at));
    const double largest = *std::ranges::max_element(column);
    double total = 0;
    for (const double x : column) total += std::exp(x - largest);
    for (int64_t channel = 0; channel < values.channels; ++channel) {
      const double logarithm = column[channel] - largest - std::log(total);
      result[(at.sample * values.channels + channel) * values.length + at.position] =
          softmax.is_log ? logarithm : std::exp(logarithm);
    }
  });
  return result;
}

Measured measure(const pass::Measure& measure) {
  const pass::Values& values = measure.values;
  std::vector<Values> sets;
  for_each_place(values.batch, values.channels, values.length, [&](Place at) {
    const std::size_t index = moments_index(measure.statistics, measure.groups, values, at);
    sets.resize(std::max(sets.size(), index + 1));
    sets[index].push_back(value_at(values, at));
  });
  Measured result;
  for (const Values& set : sets) {
    const auto count = static_cast<double>(set.size());
    double mean = 0;
    double variance = 0;
    for (const double x : set) mean += x / count;
    for (const double x : set) variance += (x - mean) * (x - mean) / count;
    result.means.push_back(mean);
    result.inv_stds.push_back(1 / std::sqrt(variance + measure.eps));
  }
  return result;
}

Derived derive(const pass::Derivation& derivation) {
  const pass::Derivation& job = derivation;
  const int64_t inputs = job.in_channels;
  const int64_t outputs = job.out_channels;
  Derived result{Values(job.phases * outputs * inputs * job.taps), {}};
  for (int64_t phase = 0; phase < job.phases; ++phase) {
    for_each_place(outputs, inputs, job.taps, [&](Place at) {
      const auto [o, i, q] = at;
      const int64_t tap = (job.is_transposed ? job.taps - 1 - q : q) * job.period;
      const int64_t from = job.is_transposed ? i * outputs + o : o * inputs + i;
      const int64_t to = job.is_transposed ? phase * outputs + o : o * job.phases + phase;
      result.weight[(to * inputs + i) * job.taps + q] =
          cpu::read(job.source, from * job.kernel_size + tap + job.first_phase + phase) *
          scale_of(job.norm, job.eps, o);
    });
    for (int64_t o = 0; o < outputs && (job.is_transposed || phase == 0); ++o) {
      result.bias.push_back(normalize(job.norm, job.eps, o, read_or(job.source_bias, o, 0)));
    }
  }
  return result;
}

}  // namespace atrous::reference
