#include "reference/reference.hpp"

#include <algorithm>
#include <cmath>

#include "activation.hpp"

namespace atrous::reference {
namespace {

using std::int64_t;

double value_or(const Values& values, int64_t index, double absent) {
  return values.empty() ? absent : values[index];
}

Values activate(Activation activation, Values values) {
  with_activation(activation, [&](auto function) {
    for (double& value : values) value = function.value(value);
  });
  return values;
}

Values activation_gradient(Activation activation, const Values& input, Values gradient) {
  with_activation(activation, [&](auto function) {
    for (std::size_t i = 0; i < input.size(); ++i)
      gradient[i] = function.gradient(input[i], gradient[i]);
  });
  return gradient;
}

/// Calls visit(channel, index) for each element of a (batch, channels, length) tensor.
template <class Visit>
void for_each_element(int64_t batch, int64_t channels, int64_t length, const Visit& visit) {
  for (int64_t row = 0; row < batch * channels; ++row) {
    for (int64_t t = 0; t < length; ++t) visit(row % channels, row * length + t);
  }
}

template <class Visit>
void for_each_input(const Problem& problem, const Visit& visit) {
  for_each_element(problem.batch, problem.in_channels, problem.length, visit);
}

template <class Visit>
void for_each_output(const Problem& problem, const Visit& visit) {
  for_each_element(problem.batch, problem.out_channels, problem.output_length(), visit);
}

/// Calls visit(x's index, the weight's, y's) for each product that does not read padding.
template <class Visit>
void for_each_product(const Problem& problem, const Visit& visit) {
  const int64_t out_length = problem.output_length();
  for (int64_t out_row = 0; out_row < problem.batch * problem.out_channels; ++out_row) {
    for (int64_t channel = 0; channel < problem.in_channels; ++channel) {
      const int64_t in_row = out_row / problem.out_channels * problem.in_channels + channel;
      const int64_t filter = out_row % problem.out_channels * problem.in_channels + channel;
      for (int64_t tap = 0; tap < problem.kernel_size; ++tap) {
        const int64_t shift = tap * problem.dilation - problem.pad_left;
        const int64_t end = std::min(out_length, problem.length - shift);
        for (int64_t t = std::max<int64_t>(0, -shift); t < end; ++t) {
          visit(in_row * problem.length + t + shift, filter * problem.kernel_size + tap,
                out_row * out_length + t);
        }
      }
    }
  }
}

double values_per_channel(const Problem& problem) {
  return static_cast<double>(problem.batch * problem.length);
}

void choose_moments(const Problem& problem, const Inputs& inputs, Forward& result) {
  result.mean = inputs.running_mean;
  result.variance = inputs.running_var;
  if (problem.norm != Norm::batch) return;
  const double count = values_per_channel(problem);
  result.mean.assign(problem.in_channels, 0);
  result.variance.assign(problem.in_channels, 0);
  for_each_input(problem, [&](int64_t c, int64_t i) { result.mean[c] += inputs.x[i] / count; });
  for_each_input(problem, [&](int64_t c, int64_t i) {
    const double deviation = inputs.x[i] - result.mean[c];
    result.variance[c] += deviation * deviation / count;
  });
}

double inv_std(const Problem& problem, const Forward& forward, int64_t channel) {
  return 1 / std::sqrt(forward.variance[channel] + problem.eps);
}

Values standardize(const Problem& problem, const Forward& forward, Values x) {
  for_each_input(problem, [&](int64_t c, int64_t i) {
    x[i] = (x[i] - forward.mean[c]) * inv_std(problem, forward, c);
  });
  return x;
}

/// Turns result.dx from the gradient of the norm's output into that of its input.
void norm_backward(const Problem& problem, const Inputs& inputs, const Forward& forward,
                   Gradients& result) {
  const Values standard = standardize(problem, forward, inputs.x);
  result.dgamma.assign(problem.in_channels, 0);
  result.dbeta.assign(problem.in_channels, 0);
  for_each_input(problem, [&](int64_t c, int64_t i) {
    result.dgamma[c] += result.dx[i] * standard[i];
    result.dbeta[c] += result.dx[i];
  });
  for_each_input(problem, [&](int64_t c, int64_t i) {
    if (problem.norm == Norm::batch) {
      result.dx[i] -=
          (result.dbeta[c] + standard[i] * result.dgamma[c]) / values_per_channel(problem);
    }
    result.dx[i] *= value_or(inputs.gamma, c, 1) * inv_std(problem, forward, c);
  });
}

}  // namespace

Forward forward(const Problem& problem, const Inputs& inputs) {
  Forward result;
  result.before_pre = inputs.x;
  if (problem.norm != Norm::none) {
    choose_moments(problem, inputs, result);
    const Values standard = standardize(problem, result, inputs.x);
    for_each_input(problem, [&](int64_t c, int64_t i) {
      result.before_pre[i] =
          standard[i] * value_or(inputs.gamma, c, 1) + value_or(inputs.beta, c, 0);
    });
  }

  const Values active = activate(problem.pre, result.before_pre);
  Values& sums = result.before_mid;
  sums.resize(problem.batch * problem.out_channels * problem.output_length());
  for_each_output(problem, [&](int64_t c, int64_t i) { sums[i] = value_or(inputs.bias, c, 0); });
  for_each_product(
      problem, [&](int64_t x, int64_t w, int64_t y) { sums[y] += active[x] * inputs.weight[w]; });

  result.before_post = activate(problem.mid, sums);
  for (std::size_t i = 0; i < inputs.residual.size(); ++i)
    result.before_post[i] += inputs.residual[i];
  result.y = activate(problem.post, result.before_post);
  return result;
}

Gradients backward(const Problem& problem, const Inputs& inputs, const Forward& forward,
                   const Values& dy) {
  Gradients result;
  result.dresidual = activation_gradient(problem.post, forward.before_post, dy);
  const Values dsums = activation_gradient(problem.mid, forward.before_mid, result.dresidual);
  result.dbias.assign(problem.out_channels, 0);
  for_each_output(problem, [&](int64_t c, int64_t i) { result.dbias[c] += dsums[i]; });

  const Values active = activate(problem.pre, forward.before_pre);
  Values dactive(active.size());
  result.dweight.assign(inputs.weight.size(), 0);
  for_each_product(problem, [&](int64_t x, int64_t w, int64_t y) {
    result.dweight[w] += dsums[y] * active[x];
    dactive[x] += dsums[y] * inputs.weight[w];
  });

  result.dx = activation_gradient(problem.pre, forward.before_pre, dactive);
  if (problem.norm != Norm::none) norm_backward(problem, inputs, forward, result);
  return result;
}

}  // namespace atrous::reference
