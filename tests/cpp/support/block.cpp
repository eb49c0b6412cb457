#include "support/block.hpp"

#include <algorithm>
#include <cmath>
#include <sstream>

namespace atrous::test {
namespace {

std::string describe(const Problem& problem) {
  std::ostringstream text;
  text << "x (" << problem.batch << ", " << problem.in_channels << ", " << problem.length << "), "
       << problem.out_channels << " outputs, kernel " << problem.kernel_size << ", dilation "
       << problem.dilation << ", padding (" << problem.pad_left << ", " << problem.pad_right
       << "), type " << static_cast<int>(problem.type) << ", norm "
       << static_cast<int>(problem.norm) << ", slopes " << problem.pre.slope << " "
       << problem.mid.slope << " " << problem.post.slope;
  return text.str();
}

void expect_output(const char* name, const Tensor& actual, const Values& expected,
                   double least_tolerance = 0, double magnitude = 1) {
  if (!actual.present()) return;
  const double allowed = std::max(tolerance(actual.type()), least_tolerance);
  EXPECT_TRUE(is_close(actual.values(), expected, allowed, magnitude)) << "in " << name;
  EXPECT_TRUE(actual.gaps_untouched()) << "in " << name;
}

}  // namespace

Problem same_length(Shape shape, Norm norm, DataType type) {
  const int64_t span = (shape.kernel_size - 1) * shape.dilation;
  return {.batch = shape.batch,
          .in_channels = shape.channels,
          .out_channels = shape.channels,
          .length = shape.length,
          .kernel_size = shape.kernel_size,
          .dilation = shape.dilation,
          .pad_left = span / 2,
          .pad_right = span - span / 2,
          .type = type,
          .norm = norm,
          .pre = Activation::relu()};
}

Block::Block(const Problem& problem, std::uint64_t seed, bool irregular)
    : problem(problem), saved_norm(problem.in_channels) {
  Random random(seed);
  const auto signal = [&](int64_t channels, int64_t length) {
    const Gaps gaps{random.between(0, 3), random.between(0, 2), random.between(0, 5)};
    return Tensor(problem.type, problem.batch, channels, length, irregular ? gaps : Gaps{});
  };
  const auto array = [&](int64_t size) {
    const DataType type =
        random.pick({DataType::f32, DataType::f32, DataType::f16, DataType::bf16});
    return Tensor(irregular ? type : DataType::f32, size);
  };
  const int64_t products = problem.in_channels * problem.kernel_size;
  for (Tensor* t : {&x, &dx}) *t = signal(problem.in_channels, problem.length);
  for (Tensor* t : {&residual, &y, &dy, &dresidual})
    *t = signal(problem.out_channels, problem.output_length());
  for (Tensor* t : {&weight, &dweight}) *t = array(problem.out_channels * products);
  for (Tensor* t : {&bias, &dbias}) *t = array(problem.out_channels);
  if (problem.norm != Norm::none) {
    for (Tensor* t : {&gamma, &beta, &running_mean, &running_var, &dgamma, &dbeta})
      *t = array(problem.in_channels);
  }
  for (Tensor* t : {&bias, &residual, &beta, &running_mean, &dy}) random.fill(*t, -1, 1);
  const double bound = 2 / std::sqrt(static_cast<double>(products));
  random.fill(weight, -bound, bound);
  random.fill(x, -1.5, 2.5);
  random.fill(gamma, -2, 2);
  random.fill(running_var, 0.3, 3);
}

ForwardArgs Block::forward_args() {
  return {.x = x.signal(),
          .weight = weight.array(),
          .bias = bias.array(),
          .residual = residual_is_x ? x.signal() : residual.signal(),
          .gamma = gamma.array(),
          .beta = beta.array(),
          .running_mean = running_mean.array(),
          .running_var = running_var.array(),
          .batches_tracked = &batches_tracked,
          .momentum = momentum,
          .y = y.signal(),
          .saved_norm = saved_norm.data()};
}

BackwardArgs Block::backward_args() {
  return {.dy = dy.signal(),
          .x = x.signal(),
          .weight = weight.array(),
          .bias = bias.array(),
          .y = y.signal(),
          .saved_norm = saved_norm.data(),
          .residual_is_x = residual_is_x,
          .dx = dx.signal(),
          .dresidual = dresidual.signal(),
          .dweight = dweight.array(),
          .dbias = dbias.array(),
          .dgamma = dgamma.array(),
          .dbeta = dbeta.array()};
}

void Block::run_forward(const Context& context) {
  const Workspace workspace(context, forward_workspace_bytes(problem, context));
  forward(problem, forward_args(), workspace.context());
}

void Block::run_backward(const Context& context) {
  const Workspace workspace(context, backward_workspace_bytes(problem, backward_args(), context));
  backward(problem, backward_args(), workspace.context());
}

reference::Inputs Block::inputs() const {
  return {.x = x.values(),
          .weight = weight.values(),
          .bias = bias.values(),
          .residual = residual_is_x ? x.values() : residual.values(),
          .gamma = gamma.values(),
          .beta = beta.values(),
          .running_mean = running_mean.values(),
          .running_var = running_var.values()};
}

/// Rounding can flip an activation whose input is nearly zero. Moves x away from such places, and
/// lets no gradient reach the others. Returns the oracle's forward of what is left.
reference::Forward Block::avoid_kinks() {
  const auto is_near_kink = [](double value) { return value != 0 && std::abs(value) < 1e-5; };
  // Some CPUs round the operands of a bfloat16 convolution.
  const double margin = problem.type == DataType::bf16 ? 0.05 : 1e-5;
  const auto may_flip = [&](double value) { return value != 0 && std::abs(value) < margin; };
  while (true) {
    const reference::Inputs values = inputs();
    reference::Forward expected = reference::forward(problem, values);
    const auto kink =
        std::find_if(expected.before_pre.begin(), expected.before_pre.end(), is_near_kink);
    if (kink == expected.before_pre.end()) {
      for (int64_t i = 0; i < dy.size(); ++i) {
        if (may_flip(expected.before_mid[i]) || may_flip(expected.before_post[i])) dy.set(i, 0);
      }
      return expected;
    }
    for (int64_t i = 0; i < x.size(); ++i) {
      if (is_near_kink(expected.before_pre[i])) x.set(i, values.x[i] + 0.25);
    }
  }
}

void Block::expect_correct(const Context& context) {
  SCOPED_TRACE(describe(problem));
  const reference::Forward expected = avoid_kinks();
  reference::Gradients gradients = reference::backward(problem, inputs(), expected, dy.values());
  if (residual_is_x) {
    for (int64_t i = 0; i < x.size(); ++i) gradients.dx[i] += gradients.dresidual[i];
  }

  run_forward(context);
  run_backward(context);
  // The gradient of a leaky `mid` or `post` is rounded to the signals' type on its way, as are
  // bfloat16 operands.
  const bool rounds =
      problem.type == DataType::bf16 || !problem.mid.is_identity() || !problem.post.is_identity();
  const double inherited = rounds ? tolerance(problem.type) : 0;
  // A sum that happens to cancel keeps the error of a typical one.
  const double typical_sum = 1 + std::sqrt(problem.batch * problem.output_length()) / 4;
  expect_output("y", y, expected.y);
  expect_output("dx", dx, gradients.dx);
  expect_output("dresidual", dresidual, gradients.dresidual);
  expect_output("dweight", dweight, gradients.dweight, inherited, typical_sum);
  expect_output("dbias", dbias, gradients.dbias, inherited, typical_sum);
  expect_output("dgamma", dgamma, gradients.dgamma, inherited, typical_sum);
  expect_output("dbeta", dbeta, gradients.dbeta, inherited, typical_sum);
}

}  // namespace atrous::test
