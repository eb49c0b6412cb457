// A layer of few positions in one launch, in fp32, straight from its plain weights. It is bound by
// latency, so it spreads over many blocks and keeps many loads in flight. See plan/small_layer.hpp.
#pragma once

#include "atrous/atrous.hpp"
#include "cuda/core/element.cuh"
#include "cuda/core/launch.cuh"
#include "cuda/engine/elements.cuh"
#include "norm_math.hpp"
#include "plan/small_layer.hpp"

namespace atrous::cuda::small_layer {

using Plan = plan::SmallLayerPlan;
using std::int64_t;

inline constexpr int threads = Plan::threads;
inline constexpr int patch_size = Plan::patch_outputs * Plan::patch_positions;
static_assert(patch_size == 32, "each lane ends with one sum of its warp's patch");

struct Job {
  Problem problem;
  ForwardArgs args;
  Plan plan;
  Divisor output_groups;
  Divisor tiles;  ///< Of a sample.
  Divisor tap_spacing;
  Divisor row_threads;  ///< That stage one row, a column each.
  int row_step;         ///< The rows that the block stages at once.
  bool has_aligned_filters;
};

struct Tile {
  int sample;
  int output;
  int position;
};

template <class T>
__device__ const T* filter_of(const Job& job, int output) {
  return static_cast<const T*>(job.args.weight.data) +
         int64_t{output} * static_cast<int>(job.problem.in_channels) * job.plan.taps;
}

/// A hint, so it may come before the previous kernel's end.
template <class T>
__device__ void prefetch_filters(const Job& job, Tile tile, int outputs) {
  constexpr std::uintptr_t line_bytes = 128;
  const auto end = reinterpret_cast<std::uintptr_t>(filter_of<T>(job, tile.output + outputs));
  auto line =
      reinterpret_cast<std::uintptr_t>(filter_of<T>(job, tile.output)) + threadIdx.x * line_bytes;
  for (; line < end; line += threads * line_bytes) ptx::prefetch_to_l2_if(true, line);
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

/// Starts the copy of `count` weights of one output.
template <class T>
__device__ void stage_filter(const Job& job, const T* from, int count, T* to) {
  const int thread = static_cast<int>(threadIdx.x);
  if (!job.has_aligned_filters) {
#pragma unroll 4
    for (int i = thread; i < count; i += threads) to[i] = from[i];
    return;
  }
#pragma unroll 1
  for (int i = thread * chunk_elements<T>; i < count; i += threads * chunk_elements<T>) {
    ptx::copy_async(address_of(to + i), from + i);
  }
}

/// Calls visit(row, staged value, position) for this thread's share of the rows, and `padding` for
/// what lies outside x. A thread keeps to one column, so one position serves many rows.
template <class Visit, class Padding>
__device__ void for_each_value(const Job& job, Tile tile, int channels, float* rows, Visit visit,
                               Padding padding) {
  const Problem& problem = job.problem;
  const auto [first_row, first_column] = job.row_threads.divide(static_cast<int>(threadIdx.x));
  if (first_row >= job.row_step) return;
  const int stride = job.plan.row_floats();
#pragma unroll 1
  for (int column = first_column; column < job.plan.columns(); column += threads) {
    const auto [tap, along] = job.tap_spacing.divide(column);
    const int position = tile.position - static_cast<int>(problem.pad_left) +
                         tap * static_cast<int>(problem.dilation) + along;
    if (static_cast<unsigned>(position) >= static_cast<unsigned>(problem.length)) {
#pragma unroll 1
      for (int row = first_row; row < channels; row += job.row_step) {
        padding(rows[row * stride + column]);
      }
      continue;
    }
#pragma unroll 4
    for (int row = first_row; row < channels; row += job.row_step) {
      visit(row, rows[row * stride + column], position);
    }
  }
}

/// Starts the copy of the rows.
template <class T>
__device__ void stage_rows(const Job& job, Tile tile, int first_channel, int channels,
                           float* rows) {
  const T* const first = row_of<T>(job.args.x, tile.sample, first_channel);
  const auto copy = [&](int row, float& value, int position) {
    const T* const source = first + row * job.args.x.channel_stride + position;
    if constexpr (std::is_same_v<T, float>) {
      ptx::copy_word_async(address_of(&value), reinterpret_cast<std::uintptr_t>(source));
    } else {
      value = element_of<T>(load_bits(source), 0);
    }
  };
  for_each_value(job, tile, channels, rows, copy, [](float& value) { value = 0; });
}

/// Each thread takes the values that it staged.
__device__ inline void activate_rows(const Job& job, Tile tile, int channels,
                                     const ChannelNorm* norms, float* rows) {
  const bool has_norm = job.problem.norm != Norm::none;
  if (!has_norm && job.problem.pre.is_identity()) return;
  const auto activate = [&](int row, float& value, int /*position*/) {
    const ChannelNorm norm = has_norm ? norms[row] : ChannelNorm{0, 1, 0, 1};
    value = leaky_relu(job.problem.pre, fmaf(value - norm.mean, norm.scale, norm.shift));
  };
  for_each_value(job, tile, channels, rows, activate, [](float& /*value*/) {});
}

template <class T>
__device__ void multiply(const Plan& plan, const T* filter, const float* row,
                         float (&sums)[patch_size]) {
#pragma unroll 1
  for (int tap = 0; tap < plan.taps; ++tap, row += plan.tap_spacing) {
#pragma unroll
    for (int output = 0; output < Plan::patch_outputs; ++output) {
      const float weight = element_of<T>(load_bits(filter + output * plan.filter_size() + tap), 0);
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

template <class Arch, class T>
__global__ void __launch_bounds__(threads, 2) kernel(const __grid_constant__ Job job) {
  extern __shared__ ChannelNorm norms[];
  const Problem& problem = job.problem;
  const ForwardArgs& args = job.args;
  const Plan& plan = job.plan;
  auto* const filters = reinterpret_cast<T*>(norms + threads);
  const int filters_size = Plan::patch_outputs * plan.filter_size();
  auto* const rows = reinterpret_cast<float*>(filters + filters_size);

  const auto [rest, group] = job.output_groups.divide(static_cast<int>(blockIdx.x));
  const auto [sample, along] = job.tiles.divide(rest);
  const Tile tile{sample, group * Plan::patch_outputs, along * plan.positions()};
  const int outputs =
      min(Plan::patch_outputs, static_cast<int>(problem.out_channels) - tile.output);
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread & (plan.lanes() - 1);
  const int patch_first = (thread >> plan.lane_bits) * Plan::patch_positions;

  const int own_taps = lane * plan.taps;
  const int own_values = lane * plan.row_floats() + patch_first;

  // The first warp of each patch finishes it.
  const int output = tile.output + lane / Plan::patch_positions;
  const int position = tile.position + patch_first + lane % Plan::patch_positions;
  const bool finishes =
      lane < outputs * Plan::patch_positions && position < problem.output_length();

  if (tile.sample == 0 && tile.position == 0) prefetch_filters<T>(job, tile, outputs);
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  const std::uint32_t residual = load_if(finishes && args.residual.data != nullptr,
                                         row_of<T>(args.residual, tile.sample, output) + position);
  const LoadedValue bias(args.bias, finishes ? output : 0, 0);

  // The sums of outputs that do not exist may hold anything.
  float sums[patch_size] = {};
  for (int first = 0; first < problem.in_channels; first += plan.lanes()) {
    const int channels = min(plan.lanes(), static_cast<int>(problem.in_channels) - first);
#pragma unroll 1
    for (int i = 0; i < outputs; ++i) {
      stage_filter(job, filter_of<T>(job, tile.output + i) + first * plan.taps,
                   channels * plan.taps, filters + i * plan.filter_size());
    }
    stage_rows<T>(job, tile, first, channels, rows);
    ptx::commit_copies();
    if (problem.norm != Norm::none) {
      stage_norms(job, first, norms);
      __syncthreads();
    }
    ptx::await_copies<0>();
    activate_rows(job, tile, channels, norms, rows);
    __syncthreads();
    if (lane < channels) {
      multiply(plan, filters + own_taps, rows + own_values, sums);
    }
    __syncthreads();
  }

  auto* const warp_sums = reinterpret_cast<float*>(norms);
  warp_sums[thread] = sum_across_warp(sums);
  __syncthreads();
  if (!finishes) return;
  float sum = 0;
  for (int other = 0; other < plan.lanes(); other += 32) sum += warp_sums[thread + other];
  sum = leaky_relu(problem.mid, sum + bias.get()) + element_of<T>(residual, 0);
  row_of<T>(args.y, tile.sample, output)[position] = T(leaky_relu(problem.post, sum));
}

/// The weights have the problem's type.
template <class Arch>
void run(const Problem& problem, const ForwardArgs& args, const Plan& plan,
         const Context& context) {
  const auto groups = static_cast<int>(ceil_div(problem.out_channels, Plan::patch_outputs));
  const auto tiles = static_cast<int>(ceil_div(problem.output_length(), plan.positions()));
  const auto filter_bits = reinterpret_cast<std::intptr_t>(args.weight.data) |
                           problem.in_channels * problem.kernel_size * size_of(problem.type);
  const Job job{.problem = problem,
                .args = args,
                .plan = plan,
                .output_groups = Divisor(groups),
                .tiles = Divisor(tiles),
                .tap_spacing = Divisor(plan.tap_spacing),
                .row_threads = Divisor(std::min(plan.columns(), threads)),
                .row_step = threads / std::min(plan.columns(), threads),
                .has_aligned_filters = filter_bits % sizeof(Words) == 0};
  const Grid grid{problem.batch * tiles * groups, threads, plan.shared_bytes(problem.type)};
  with_element_type(problem.type,
                    [&]<class T>(T) { launch<Arch, kernel<Arch, T>>(grid, context, job); });
}

}  // namespace atrous::cuda::small_layer
