// The forward pass: statistics if needed, preparation, then the convolution.
#pragma once

#include "cuda/conv/finishers.cuh"
#include "cuda/conv/launch.cuh"
#include "cuda/pointwise/totals.cuh"
#include "plan/planner.hpp"

namespace atrous::cuda {

struct ForwardWorkspace {
  Words* packed_weights;
  ChannelNorm* norm;
  double2* partial_moments;
  CompactBuffers compact;
  std::size_t bytes;

  ForwardWorkspace(const Problem& problem, void* base) {
    WorkspaceCarver carver(base);
    const plan::ConvShape shape = plan::forward_shape(problem);
    packed_weights = carver.take<Words>(plan::max_packed_chunks(shape, shape.element_bytes));
    norm = carver.take<ChannelNorm>(problem.in_channels);
    partial_moments = take_partial_moments(carver, problem.in_channels);
    if (problem.type == DataType::f32) {
      compact = {carver.take<Words>(plan::max_packed_chunks(shape, 2)),
                 carver.take<ChannelNorm>(problem.in_channels),
                 carver.take<float>(round_up(problem.out_channels, plan::max_tile_rows))};
    }
    bytes = carver.used();
  }
};

inline bool is_norm_given(const Problem& problem, const ForwardArgs& args) {
  return problem.norm == Norm::running && args.running_mean.data == nullptr;
}

inline plan::ConvShape shape_of(const Problem& problem, const ForwardArgs& args,
                                bool flips_weights = false) {
  plan::ConvShape shape = plan::forward_shape(problem);
  shape.flips_weights = flips_weights;
  if (args.residual.data != nullptr) {
    shape.addend = args.residual.data == args.x.data ? plan::Addend::input : plan::Addend::other;
  }
  shape.has_known_range = problem.norm != Norm::none && !is_norm_given(problem, args) &&
                          suits_compact_operands(problem.pre);
  shape.follows_statistics = problem.norm == Norm::batch;
  const auto weight_bits = reinterpret_cast<std::intptr_t>(args.weight.data) |
                           problem.in_channels * problem.kernel_size * shape.element_bytes;
  shape.has_plain_weights =
      !flips_weights && args.weight.type == problem.type && weight_bits % plan::chunk_bytes == 0;
  return shape;
}

template <class Arch, class T, class Finisher>
void run_forward(const Problem& problem, const ForwardArgs& args, const ForwardLinks& links,
                 const plan::ConvShape& shape, const Finisher& finisher, const Context& context) {
  const plan::Machine machine = current_machine<Arch>(context);
  const plan::ConvPlan plan = plan::plan_conv(shape, machine);
  const ForwardWorkspace workspace(problem, context.workspace);
  ChannelNorm* table = args.saved_norm != nullptr ? args.saved_norm : workspace.norm;
  if (problem.norm == Norm::none) table = nullptr;

  NormJob norm{.table = table,
               .is_given = is_norm_given(problem, args),
               .eps = problem.eps,
               .gamma = args.gamma,
               .beta = args.beta,
               .running_mean = args.running_mean,
               .running_var = args.running_var,
               .batches_tracked = args.momentum.has_value() ? nullptr : args.batches_tracked,
               .momentum = args.momentum.value_or(0),
               .compact_table = plan.compact ? workspace.compact.norm : nullptr};
  if (problem.norm == Norm::batch && links.x.data != nullptr) {
    norm.batch = {workspace.partial_moments, 1, problem.batch * problem.length};
    launch_total<Arch>(problem.in_channels, {links.x, norm.batch, nullptr, args.batches_tracked},
                       context);
  } else if (problem.norm == Norm::batch) {
    norm.batch = launch_statistics<Arch, T>(
        input_extent(problem), args.x, workspace.partial_moments, args.batches_tracked, context);
  }
  launch_conv<Arch, T>({shape, args.x, args.weight, norm, problem.pre, workspace.packed_weights,
                        workspace.compact, links.packed_weights},
                       plan, finisher, machine, context);
}

template <class Arch>
void forward(const Problem& problem, const ForwardArgs& args, const Context& context,
             const ForwardLinks& links, bool flips_weights) {
  with_element_type(problem.type, [&]<class T>(T) {
    const OutputFinisher<T> finisher{args.y, {args.residual}, args.bias, problem.mid, problem.post};
    run_forward<Arch, T>(problem, args, links, shape_of(problem, args, flips_weights), finisher,
                         context);
  });
}

}  // namespace atrous::cuda
