// The back-end interface, over the kernels of one architecture.
#pragma once

#include "cuda/backward.cuh"
#include "cuda/linked_kernels.cuh"

namespace atrous::cuda {

/// The forward pass comes in as functions, because it is compiled apart.
template <class Arch, auto Forward, auto ForwardWorkspaceBytes>
class GpuKernels final : public Kernels {
 public:
  std::size_t forward_workspace_bytes(const Problem& problem,
                                      const Context& context) const override {
    return ForwardWorkspaceBytes(problem, context);
  }

  void forward(const Problem& problem, const ForwardArgs& args,
               const Context& context) const override {
    Forward(problem, args, context, {}, false);
  }

  std::size_t conv_gradients_workspace_bytes(const Problem& problem, const ConvGradientArgs& args,
                                             const Context& context) const override {
    const auto layer = layer_for_dx(problem, args);
    return std::max(plan_backward(problem, layer ? without_dx(args) : args, context, nullptr).bytes,
                    layer ? ForwardWorkspaceBytes(*layer, context) : 0);
  }

  void conv_gradients(const Problem& problem, const ConvGradientArgs& args,
                      const Context& context) const override {
    if (const auto layer = layer_for_dx(problem, args)) {
      Forward(*layer, args_for_dx(args), context, {.packed_weights = args.packed_weights}, true);
      return conv_gradients(problem, without_dx(args), context);
    }
    const BackwardPlan plan = plan_backward(problem, args, context, context.workspace);
    with_element_type(problem.type, [&]<class T>(T) {
      run_conv_gradients<Arch, T>(problem, args, plan, context);
    });
  }

  void activation_gradient(const Problem& problem, Activation activation, ActivationEnd end,
                           Signal value, Signal gradient, MutableSignal result,
                           const Context& context) const override {
    with_element_type(problem.type, [&]<class T>(T) {
      launch_elementwise<Arch, T>(
          elementwise_job<T>(output_extent(problem), ActivationGradient{activation, end}, value,
                             gradient, result),
          context);
    });
  }

  void batch_moments(const Problem& problem, Signal x, double* moments,
                     const Context& context) const override {
    with_element_type(problem.type, [&]<class T>(T) {
      run_moments<Arch, T>(input_extent(problem), x, static_cast<double2*>(context.workspace),
                           moments, {}, context);
    });
  }

  void add_statistics_gradient(const Problem& problem, const StatisticsGradientArgs& args,
                               const Context& context) const override {
    with_element_type(problem.type, [&]<class T>(T) {
      launch_elementwise<Arch, T>(statistics_gradient_job<T>(problem, args), context);
    });
  }

  const LinkedKernels* linked(const Problem& /*problem*/) const override {
    static const GpuLinkedKernels<Arch, Forward> kernels;
    return &kernels;
  }

 private:
  static ConvGradientArgs without_dx(ConvGradientArgs args) {
    args.dx = {};
    args.packed_weights = nullptr;
    return args;
  }

  static BackwardPlan plan_backward(const Problem& problem, const ConvGradientArgs& args,
                                    const Context& context, void* workspace) {
    BackwardPlan plan(problem, args, current_machine<Arch>(context));
    plan.lay_out(problem, workspace);
    return plan;
  }
};

}  // namespace atrous::cuda
