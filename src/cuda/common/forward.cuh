// The forward pass: statistics if needed, preparation, then the convolution.
#pragma once

#include "cuda/common/conv_kernel.cuh"
#include "cuda/common/finishers.cuh"
#include "plan/conv_planner.hpp"

namespace atrous::cuda {

struct ForwardWorkspace {
  Words* packed_weights;
  ChannelNorm* norm;
  double2* partial_moments;
  std::size_t bytes;

  ForwardWorkspace(const Problem& problem, void* base) {
    WorkspaceCarver carver(base);
    packed_weights = carver.take<Words>(plan::max_packed_chunks(plan::forward_shape(problem)));
    norm = carver.take<ChannelNorm>(problem.in_channels);
    partial_moments = take_partial_moments(carver, problem.in_channels);
    bytes = carver.used();
  }
};

template <class Arch, class T>
void run_forward(const Problem& problem, const ForwardArgs& args, const plan::Machine& machine,
                 const plan::ConvPlan& plan, const Context& context) {
  const plan::ConvShape shape = plan::forward_shape(problem);
  const ForwardWorkspace workspace(problem, context.workspace);
  ChannelNorm* table = args.saved_norm != nullptr ? args.saved_norm : workspace.norm;
  if (problem.norm == Norm::none) table = nullptr;

  NormJob norm{.table = table,
               .is_given = problem.norm == Norm::running && args.running_mean.data == nullptr,
               .eps = problem.eps,
               .gamma = args.gamma,
               .beta = args.beta,
               .running_mean = args.running_mean,
               .running_var = args.running_var,
               .batches_tracked = args.momentum.has_value() ? nullptr : args.batches_tracked,
               .momentum = args.momentum.value_or(0)};
  if (problem.norm == Norm::batch) {
    norm.batch = launch_statistics<Arch, T>(
        input_extent(problem), args.x, workspace.partial_moments, args.batches_tracked, context);
  }
  const Source x = input_source(shape, args.x);
  launch_conv<Arch, T>(
      {{shape, plan, args.weight, x.order, norm, workspace.packed_weights}, x, problem.pre.slope},
      OutputFinisher<T>{args.y, {args.residual}, args.bias, problem.mid.slope, problem.post.slope},
      machine, context);
}

template <class Arch>
void forward(const Problem& problem, const ForwardArgs& args, const Context& context) {
  const plan::Machine machine = current_machine<Arch>(context);
  plan::ConvShape shape = plan::forward_shape(problem);
  if (args.residual.data != nullptr) {
    shape.addend = args.residual.data == args.x.data ? plan::Addend::input : plan::Addend::other;
  }
  const plan::ConvPlan plan = plan::plan_conv(shape, machine);
  with_element_type(problem.type, [&]<class T>(T) {
    run_forward<Arch, T>(problem, args, machine, plan, context);
  });
}

}  // namespace atrous::cuda
