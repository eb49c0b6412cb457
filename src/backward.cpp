// Undoes the activations that follow the convolution, then hands the rest to the back end.
#include <algorithm>

#include "atrous/training.hpp"
#include "backends.hpp"
#include "plan/workspace.hpp"
#include "training/jobs.hpp"
#include "training/signs.hpp"
#include "validate.hpp"

namespace atrous {
namespace {

/// The forward as far as `mid`'s input, which y does not tell, on the saved norm.
Problem up_to_mid(Problem problem) {
  if (problem.norm == Norm::batch) problem.norm = Norm::running;
  problem.mid = problem.post = {};
  return problem;
}

ConvGradientArgs conv_gradient_args(const Problem& problem, const BackwardArgs& args) {
  return {.dy = args.dy,
          .x = args.x,
          .weight = args.weight,
          .saved_norm = problem.norm == Norm::none ? nullptr : args.saved_norm,
          .dx = args.dx,
          .dweight = args.dweight,
          .dbias = args.dbias,
          .dgamma = args.dgamma,
          .dbeta = args.dbeta};
}

struct BackwardWorkspace {
  MutableSignal before_post;  // The gradient of post's input.
  MutableSignal before_mid;   // The gradient of mid's input.
  std::byte* for_kernels = nullptr;
  std::size_t kernel_bytes = 0;
  std::size_t total_bytes = 0;
};

BackwardWorkspace lay_out(const Kernels& kernels, const Problem& problem, const BackwardArgs& args,
                          const Context& context, void* base) {
  WorkspaceCarver carver(base);
  const auto take_output = [&] {
    const std::int64_t elements = problem.batch * problem.out_channels * problem.output_length();
    return MutableSignal::dense(carver.take<std::byte>(elements * size_of(problem.type)),
                                problem.out_channels, problem.output_length());
  };
  BackwardWorkspace workspace;
  workspace.before_post = args.dresidual;
  if (!problem.post.is_identity() && args.dresidual.data == nullptr) {
    workspace.before_post = take_output();
  }
  workspace.kernel_bytes =
      kernels.conv_gradients_workspace_bytes(problem, conv_gradient_args(problem, args), context);
  if (!problem.mid.is_identity()) {
    workspace.before_mid = take_output();
    workspace.kernel_bytes = std::max(workspace.kernel_bytes,
                                      kernels.forward_workspace_bytes(up_to_mid(problem), context));
  }
  workspace.for_kernels = carver.take<std::byte>(static_cast<std::int64_t>(workspace.kernel_bytes));
  workspace.total_bytes = carver.used();
  return workspace;
}

}  // namespace

std::size_t backward_workspace_bytes(const Problem& problem, const BackwardArgs& args,
                                     const Context& context) {
  validate(problem);
  return lay_out(selected_kernels(context), problem, args, context, nullptr).total_bytes;
}

void backward(const Problem& problem, const BackwardArgs& args, const Context& context) {
  backward(problem, args, nullptr, context);
}

void backward(const Problem& problem, const BackwardArgs& args, const void* mid_signs,
              const Context& context) {
  validate(problem, args);
  const Kernels& kernels = selected_kernels(context);
  const BackwardWorkspace workspace = lay_out(kernels, problem, args, context, context.workspace);
  validate_workspace(context, workspace.total_bytes);
  Context inner = context;
  inner.workspace = workspace.for_kernels;
  inner.workspace_bytes = workspace.kernel_bytes;

  ConvGradientArgs conv = conv_gradient_args(problem, args);
  if (workspace.before_post.data != nullptr) {
    const Signal output = problem.post.is_identity() ? args.dy : args.y;
    kernels.activation_gradient(problem, problem.post, ActivationEnd::output, output, args.dy,
                                workspace.before_post, inner);
    conv.dy = workspace.before_post;
  }
  if (args.residual_is_x) conv.dx_addend = conv.dy;
  if (!problem.mid.is_identity() && mid_signs != nullptr && problem.batch > 0) {
    const training::RectifierGradient job{.extent = training::output_extent(problem),
                                          .dy = conv.dy,
                                          .slope = problem.mid.slope,
                                          .signs = static_cast<const std::uint8_t*>(mid_signs),
                                          .dx = workspace.before_mid};
    training::job_runner(selected_backend(context)).run(job, inner);
    conv.dy = workspace.before_mid;
  } else if (!problem.mid.is_identity()) {
    const ForwardArgs again{.x = args.x,
                            .weight = args.weight,
                            .bias = args.bias,
                            .y = workspace.before_mid,
                            .saved_norm = const_cast<ChannelNorm*>(conv.saved_norm)};
    kernels.forward(up_to_mid(problem), again, inner);
    kernels.activation_gradient(problem, problem.mid, ActivationEnd::input, workspace.before_mid,
                                conv.dy, workspace.before_mid, inner);
    conv.dy = workspace.before_mid;
  }
  kernels.conv_gradients(problem, conv, inner);
}

void add_statistics_gradient(const Problem& problem, const StatisticsGradientArgs& args,
                             const Context& context) {
  validate(problem, args);
  selected_kernels(context).add_statistics_gradient(problem, args, context);
}

}  // namespace atrous
