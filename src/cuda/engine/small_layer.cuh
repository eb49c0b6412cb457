// A layer of few positions in one launch, in fp32, straight from its plain weights. It is bound by
// latency, so it spreads over many blocks and keeps many loads in flight. See plan/small_layer.hpp.
#pragma once

#include "atrous/atrous.hpp"
#include "cuda/core/element.cuh"
#include "cuda/core/launch.cuh"
#include "cuda/ptx/sync.cuh"
#include "norm_math.hpp"
#include "plan/small_layer.hpp"

namespace atrous::cuda::small_layer {

using Plan = plan::SmallLayerPlan;
using std::int64_t;

inline constexpr int threads = Plan::threads;
inline constexpr int patch_size = Plan::patch_outputs * Plan::patch_positions;
inline constexpr int loads_in_flight = 16;
static_assert(patch_size == 32, "each lane ends with one sum of its warp's patch");

struct Job {
  Problem problem;
  ForwardArgs args;
  Plan plan;
  Divisor output_groups;
  Divisor tiles;  ///< Of a sample.
  Divisor columns;
  Divisor tap_spacing;
  Divisor filter_floats;
};

struct Tile {
  int sample;
  int output;
  int position;
};

__device__ inline LoadedValue load(const void* data, DataType type, int64_t index, bool is_there) {
  const void* const element = static_cast<const std::byte*>(data) + index * size_of(type);
  return {{is_there ? element : nullptr, type}, 0, 0};
}

__device__ inline float leaky_relu(Activation activation, float x) {
  return activation.slope == 0 ? Relu{}.value(x) : LeakyRelu{activation.slope}.value(x);
}

/// Calls store(i, value) with the value of load(i), for each i below `count`.
template <class Load, class Store>
__device__ void stage(int count, Load load, Store store) {
  for (int first = static_cast<int>(threadIdx.x); first < count;
       first += threads * loads_in_flight) {
    LoadedValue values[loads_in_flight];
#pragma unroll
    for (int i = 0; i < loads_in_flight; ++i) {
      if (first + i * threads < count) values[i] = load(first + i * threads);
    }
#pragma unroll
    for (int i = 0; i < loads_in_flight; ++i) {
      if (first + i * threads < count) store(first + i * threads, values[i].get());
    }
  }
}

/// A hint, so it may come before the previous kernel's end.
__device__ inline void prefetch_filters(const Job& job, Tile tile) {
  const Problem& problem = job.problem;
  const int64_t filter_bytes =
      problem.in_channels * problem.kernel_size * size_of(job.args.weight.type);
  const int64_t outputs = min(int64_t{Plan::patch_outputs}, problem.out_channels - tile.output);
  const auto start = reinterpret_cast<std::uintptr_t>(job.args.weight.data);
  for (int64_t byte = threadIdx.x * 128; byte < outputs * filter_bytes; byte += threads * 128) {
    ptx::prefetch_to_l2_if(tile.position == 0, start + tile.output * filter_bytes + byte);
  }
}

__device__ inline void stage_norms(const Job& job, int first_channel, ChannelNorm* norms) {
  const ForwardArgs& args = job.args;
  const int channel = first_channel + static_cast<int>(threadIdx.x);
  if (channel >= job.problem.in_channels) return;
  const LoadedValue mean(args.running_mean, channel, 0);
  const LoadedValue variance(args.running_var, channel, 1);
  const LoadedValue gamma(args.gamma, channel, 1);
  const LoadedValue beta(args.beta, channel, 0);
  norms[threadIdx.x] =
      make_channel_norm(mean.get(), variance.get(), job.problem.eps, gamma.get(), beta.get());
}

__device__ inline void stage_filters(const Job& job, Tile tile, int first_channel, float* filters) {
  const Problem& problem = job.problem;
  const Array weight = job.args.weight;
  const int filter_size = static_cast<int>(problem.in_channels) * job.plan.taps;
  const auto load_weight = [&](int index) {
    const auto [row, along] = job.filter_floats.divide(index);
    const int output = tile.output + row;
    const int in_filter = first_channel * job.plan.taps + along;
    return load(weight.data, weight.type, int64_t{output} * filter_size + in_filter,
                output < problem.out_channels && in_filter < filter_size);
  };
  stage(Plan::patch_outputs * job.plan.filter_floats(), load_weight,
        [&](int index, float value) { filters[index] = value; });
}

__device__ inline void stage_rows(const Job& job, Tile tile, int first_channel, int channels,
                                  const ChannelNorm* norms, float* rows) {
  const Problem& problem = job.problem;
  const Signal& x = job.args.x;
  const auto position_of = [&](int column) {
    const auto [tap, along] = job.tap_spacing.divide(column);
    return tile.position - static_cast<int>(problem.pad_left) +
           tap * static_cast<int>(problem.dilation) + along;
  };
  const auto is_inside = [&](int position) {
    return static_cast<unsigned>(position) < static_cast<unsigned>(problem.length);
  };
  const auto load_value = [&](int index) {
    const auto [row, column] = job.columns.divide(index);
    const int position = position_of(column);
    return load(x.data, problem.type,
                tile.sample * x.batch_stride + (first_channel + row) * x.channel_stride + position,
                is_inside(position));
  };
  const auto keep_value = [&](int index, float value) {
    const auto [row, column] = job.columns.divide(index);
    if (problem.norm != Norm::none && is_inside(position_of(column))) {
      value = fmaf(value - norms[row].mean, norms[row].scale, norms[row].shift);
    }
    rows[row * job.plan.row_floats() + column] = leaky_relu(problem.pre, value);
  };
  stage(channels * job.plan.columns(), load_value, keep_value);
}

__device__ inline void multiply(const Plan& plan, const float* filter, const float* row,
                                float (&sums)[patch_size]) {
  for (int tap = 0; tap < plan.taps; ++tap, row += plan.tap_spacing) {
#pragma unroll
    for (int output = 0; output < Plan::patch_outputs; ++output) {
      const float weight = filter[output * plan.filter_floats() + tap];
#pragma unroll
      for (int t = 0; t < Plan::patch_positions; ++t) {
        float& sum = sums[output * Plan::patch_positions + t];
        sum = fmaf(weight, row[t], sum);
      }
    }
  }
}

/// Lane i gets the warp's total of sums[i]. Each round halves what a lane holds.
template <int Half = patch_size / 2>
__device__ float sum_across_warp(float (&sums)[patch_size]) {
  const bool keeps_upper = (lane_index() & Half) != 0;
#pragma unroll
  for (int i = 0; i < Half; ++i) {
    const float given = keeps_upper ? sums[i] : sums[i + Half];
    sums[i] = (keeps_upper ? sums[i + Half] : sums[i]) + __shfl_xor_sync(all_lanes, given, Half);
  }
  if constexpr (Half > 1) sum_across_warp<Half / 2>(sums);
  return sums[0];
}

template <class Arch>
__global__ void __launch_bounds__(threads, 2) kernel(const __grid_constant__ Job job) {
  extern __shared__ ChannelNorm norms[];
  const Problem& problem = job.problem;
  const ForwardArgs& args = job.args;
  const Plan& plan = job.plan;
  auto* const filters = reinterpret_cast<float*>(norms + threads);
  float* const rows = filters + Plan::patch_outputs * plan.filter_floats();

  const auto [rest, group] = job.output_groups.divide(static_cast<int>(blockIdx.x));
  const auto [sample, along] = job.tiles.divide(rest);
  const Tile tile{sample, group * Plan::patch_outputs, along * plan.positions()};
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread % plan.lanes;
  const int patch_first = thread / plan.lanes * Plan::patch_positions;

  prefetch_filters(job, tile);
  ptx::await_previous_kernel();
  ptx::release_next_kernel();

  // The first warp of each patch finishes it.
  const int output = tile.output + lane / Plan::patch_positions;
  const int position = tile.position + patch_first + lane % Plan::patch_positions;
  const bool finishes =
      lane < patch_size && output < problem.out_channels && position < problem.output_length();
  const auto offset_in = [&](const auto& signal) {
    return tile.sample * signal.batch_stride + output * signal.channel_stride + position;
  };
  const LoadedValue bias =
      load(args.bias.data, args.bias.type, output, finishes && args.bias.data != nullptr);
  const LoadedValue residual = load(args.residual.data, problem.type, offset_in(args.residual),
                                    finishes && args.residual.data != nullptr);

  float sums[patch_size] = {};
  for (int first = 0; first < problem.in_channels; first += plan.lanes) {
    const int channels = min(plan.lanes, static_cast<int>(problem.in_channels) - first);
    if (problem.norm != Norm::none) {
      stage_norms(job, first, norms);
      __syncthreads();
    }
    stage_filters(job, tile, first, filters);
    stage_rows(job, tile, first, channels, norms, rows);
    __syncthreads();
    if (lane < channels) {
      multiply(plan, filters + lane * plan.taps, rows + lane * plan.row_floats() + patch_first,
               sums);
    }
    __syncthreads();
  }

  auto* const warp_sums = reinterpret_cast<float*>(norms);
  warp_sums[thread] = sum_across_warp(sums);
  __syncthreads();
  if (!finishes) return;
  float sum = 0;
  for (int other = 0; other < plan.lanes; other += 32) sum += warp_sums[thread + other];
  sum = leaky_relu(problem.mid, sum + bias.get()) + residual.get();
  store_value({args.y.data, problem.type}, offset_in(args.y), leaky_relu(problem.post, sum));
}

template <class Arch>
void run(const Problem& problem, const ForwardArgs& args, const Plan& plan,
         const Context& context) {
  const auto groups = static_cast<int>(ceil_div(problem.out_channels, Plan::patch_outputs));
  const auto tiles = static_cast<int>(ceil_div(problem.output_length(), plan.positions()));
  launch<Arch, kernel<Arch>>({problem.batch * tiles * groups, threads, plan.shared_bytes()},
                             context,
                             Job{.problem = problem,
                                 .args = args,
                                 .plan = plan,
                                 .output_groups = Divisor(groups),
                                 .tiles = Divisor(tiles),
                                 .columns = Divisor(plan.columns()),
                                 .tap_spacing = Divisor(plan.tap_spacing),
                                 .filter_floats = Divisor(plan.filter_floats())});
}

}  // namespace atrous::cuda::small_layer
