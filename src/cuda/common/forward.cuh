// The forward pass: statistics if needed, preparation, then the convolution.
#pragma once

#include "cuda/common/conv_kernel.cuh"
#include "cuda/common/finishers.cuh"
#include "cuda/common/prepare.cuh"

namespace atrous::cuda {

struct ForwardWorkspace {
  Words* packed_weights;
  float* padded_bias;
  ChannelNorm* norm;
  double2* partial_moments;
  std::size_t bytes;

  ForwardWorkspace(const Problem& problem, void* base) {
    WorkspaceCarver carver(base);
    packed_weights = carver.take<Words>(plan::max_packed_chunks(plan::forward_shape(problem)));
    padded_bias = carver.take<float>(round_up(problem.out_channels, plan::max_tile_rows));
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
  const bool table_is_given = problem.norm == Norm::running && args.running_mean.data == nullptr;

  NormJob norm{.table = table_is_given ? nullptr : table,
               .channels = shape.in_channels,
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
  launch_prepare<Arch, T>(
      {shape, plan, args.weight, false, workspace.packed_weights, args.bias, workspace.padded_bias},
      norm, context);
  launch_conv<Arch, T>(
      {shape,
       plan,
       input_source(shape, args.x),
       {table, problem.pre.slope},
       workspace.packed_weights},
      OutputFinisher<T>{
          args.y, {args.residual}, workspace.padded_bias, problem.mid.slope, problem.post.slope},
      machine, context);
}

template <class Arch>
void forward(const Problem& problem, const ForwardArgs& args, const Context& context) {
  const plan::Machine machine = current_machine<Arch>(context);
  const plan::ConvPlan plan = plan::plan_conv(plan::forward_shape(problem), machine);
  with_element_type(problem.type, [&]<class T>(T) {
    run_forward<Arch, T>(problem, args, machine, plan, context);
  });
}

}  // namespace atrous::cuda
