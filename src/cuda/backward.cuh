// The convolution's gradients: which kernels run, in what order, on what workspace.
#pragma once

#include "cuda/conv/finishers.cuh"
#include "cuda/conv/launch.cuh"
#include "cuda/pointwise/elementwise.cuh"
#include "cuda/pointwise/reductions.cuh"
#include "cuda/weight_gradient/kernel.cuh"
#include "kernels.hpp"
#include "plan/planner.hpp"

namespace atrous::cuda {

/// The input's and the weights' gradients run one after the other, and share most of the workspace.
struct BackwardPlan {
  plan::Machine machine;
  bool wants_norm_sums;
  bool runs_input_gradient;
  bool may_ride;  // The statistics' gradient, with the weights'.
  plan::ConvPlan input{};
  plan::WeightGradientPlan weights{};
  int stretches = 0;

  Words* packed_weights = nullptr;
  float2* norm_sums = nullptr;
  float* mean_gradients = nullptr;
  float* partials = nullptr;
  double2* dy_moments = nullptr;
  Prestaged prestaged;
  std::size_t bytes = 0;

  BackwardPlan(const Problem& problem, const ConvGradientArgs& args, const plan::Machine& gpu)
      : machine(gpu),
        wants_norm_sums(args.wants_norm_sums(problem)),
        runs_input_gradient(wants_norm_sums || args.dx.data != nullptr),
        may_ride(args.wants_statistics_gradient(problem) && args.dweight.data != nullptr &&
                 plan::takes_rider(machine.wgmma, plan::forward_shape(problem).products > 1)) {
    if (runs_input_gradient) input = plan::plan_conv(plan::input_gradient_shape(problem), machine);
    if (args.dweight.data != nullptr) {
      weights = plan::plan_weight_gradient(plan::forward_shape(problem), machine, may_ride);
    }
  }

  void lay_out(const Problem& problem, void* base) {
    WorkspaceCarver first(base);
    if (wants_norm_sums) mean_gradients = first.take<float>(2 * problem.in_channels);
    WorkspaceCarver second = first;
    if (runs_input_gradient) {
      packed_weights = first.take<Words>(
          plan::max_packed_chunks(plan::input_gradient_shape(problem), input.operand_bytes));
    }
    if (wants_norm_sums) {
      stretches = static_cast<int>(
          problem.batch * plan::pieces_per_row(plan::input_gradient_shape(problem), input));
      norm_sums = first.take<float2>(problem.in_channels * stretches);
    }
    partials = second.take<float>(weights.partial_floats * weights.splits * weights.rounds);
    if (weights.prestaged) {
      const plan::PrestagedShape shape =
          plan::prestaged_shape(plan::forward_shape(problem), weights);
      prestaged = {second.take<Words>(weights.round_batch * shape.planes * shape.plane_chunks),
                   second.take<Words>(weights.round_batch * shape.bands * shape.band_chunks),
                   shape};
    }
    dy_moments = take_partial_moments(second, problem.out_channels);
    bytes = std::max(first.used(), second.used());
  }
};

template <class T>
ElementwiseJob<StatisticsGradient> statistics_gradient_job(
    const Problem& problem, const StatisticsGradientArgs& args,
    int lane_chunks = elementwise_lane_chunks) {
  const StatisticsGradient function{args.saved_norm, args.mean_gradients,
                                    static_cast<int>(problem.in_channels)};
  return elementwise_job<T>(input_extent(problem), function, args.x, args.dx, args.dx, lane_chunks);
}

inline MutableSignal dx_or_alike(const ConvGradientArgs& args) {
  if (args.dx.data != nullptr) return args.dx;
  return {const_cast<void*>(args.x.data), args.x.batch_stride, args.x.channel_stride};
}

/// The layer of dy that gives dx, if one does and dx is wanted.
inline std::optional<Problem> layer_for_dx(const Problem& problem, const ConvGradientArgs& args) {
  return args.dx.data == nullptr ? std::nullopt : plan::input_gradient_layer(problem);
}
inline ForwardArgs args_for_dx(const ConvGradientArgs& args) {
  return {.x = args.dy, .weight = args.weight, .residual = args.dx_addend, .y = args.dx};
}

template <class Arch, class T>
void run_input_gradient(const Problem& problem, const ConvGradientArgs& args,
                        const BackwardPlan& plan, const Context& context) {
  const plan::ConvShape shape = plan::input_gradient_shape(problem);
  launch_conv<Arch, T>({.shape = shape,
                        .input = args.dy,
                        .weight = args.weight,
                        .packed_weights = plan.packed_weights,
                        .packed_ahead = args.packed_weights},
                       plan.input,
                       GradientFinisher<T>{.output = dx_or_alike(args),
                                           .sides = {args.x, args.dx_addend},
                                           .norm = args.saved_norm,
                                           .activation = problem.pre,
                                           .wants_output = args.dx.data != nullptr,
                                           .sums = plan.norm_sums,
                                           .stretches = plan.stretches},
                       plan.machine, context);
  if (!plan.wants_norm_sums) return;
  launch<Arch, sum_norm_gradient_kernel<Arch>>(
      {problem.in_channels, 32 * reduction_warps}, context,
      NormSumParams{plan.norm_sums, plan.stretches, shape.out_channels,
                    problem.batch * problem.length, args.saved_norm, args.dgamma, args.dbeta,
                    plan.mean_gradients});
}

/// Writes each channel's moments, or its sum.
template <class Arch, class T>
void run_moments(const Extent& extent, Signal signal, double2* partial_sums, double* moments,
                 MutableArray totals, const Context& context) {
  const PartialMoments partial =
      launch_statistics<Arch, T>(extent, signal, partial_sums, nullptr, context);
  launch<Arch, sum_moments_kernel<Arch>>(
      {extent.channels, 32}, context,
      MomentSumParams{partial, static_cast<int>(extent.channels), moments, totals});
}

template <class Arch, class T>
void run_weight_gradient(const Problem& problem, const ConvGradientArgs& args,
                         const BackwardPlan& plan, const ElementwiseJob<StatisticsGradient>& rider,
                         const Context& context) {
  const plan::WeightGradientPlan& weights = plan.weights;
  const plan::ConvShape shape = plan::forward_shape(problem);
  // The kernel sums dy as it stages it.
  const bool sums_bias = args.dweight.data != nullptr && !weights.prestaged;
  if (args.dbias.data != nullptr && !sums_bias) {
    run_moments<Arch, T>(output_extent(problem), args.dy, plan.dy_moments, nullptr, args.dbias,
                         context);
  }
  if (args.dweight.data == nullptr) return;

  const MutableArray dbias = sums_bias ? args.dbias : MutableArray{};
  WeightGradientParams params{shape,
                              weights,
                              input_source(shape, args.x, shape.element_bytes),
                              output_source(shape, args.dy),
                              {args.saved_norm, problem.pre},
                              dbias.data != nullptr,
                              plan.partials,
                              Divisor(static_cast<int>(weights.length_stages)),
                              plan.prestaged,
                              rider};
  for (int round = 0; round < weights.rounds; ++round) {
    params.shape.batch = std::min(weights.round_batch, shape.batch - round * weights.round_batch);
    params.first_rider_item = params.end_rider_item;
    params.end_rider_item =
        static_cast<int>(std::int64_t{rider.items} * (round + 1) / weights.rounds);
    if (weights.prestaged) {
      launch_prestage<Arch, T>(params.shape, params.x, params.dy, params.prologue, plan.prestaged,
                               context);
    }
    launch_weight_gradient<Arch, T>(params, context);
    params.x.data += weights.round_batch * params.x.sample_pitch;
    params.dy.data += weights.round_batch * params.dy.sample_pitch;
    params.partials += weights.splits * weights.partial_floats;
  }
  launch_sum_weight_gradient<Arch>({shape, weights, plan.partials, args.dweight, dbias}, context);
}

/// All that follows the input's gradient.
template <class Arch, class T>
void run_later_gradients(const Problem& problem, const ConvGradientArgs& args,
                         const BackwardPlan& plan, const Context& context) {
  ElementwiseJob<StatisticsGradient> rider;
  const StatisticsGradientArgs statistics{args.x, args.saved_norm, plan.mean_gradients, args.dx};
  if (plan.may_ride && are_aligned_alike<T>(args.x, args.dx)) {
    rider = statistics_gradient_job<T>(problem, statistics, plan.weights.tile.rider_chunks());
  } else if (args.wants_statistics_gradient(problem)) {
    launch_elementwise<Arch, T>(statistics_gradient_job<T>(problem, statistics), context);
  }
  run_weight_gradient<Arch, T>(problem, args, plan, rider, context);
}

template <class Arch, class T>
void run_conv_gradients(const Problem& problem, const ConvGradientArgs& args,
                        const BackwardPlan& plan, const Context& context) {
  if (plan.runs_input_gradient) run_input_gradient<Arch, T>(problem, args, plan, context);
  run_later_gradients<Arch, T>(problem, args, plan, context);
}

}  // namespace atrous::cuda
