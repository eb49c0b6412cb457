// The small kernel before each convolution. It packs the weights as the ring wants them, and works
// out the norm, updating its running statistics. Nothing is cached: weights change without notice.
#pragma once

#include "atrous/atrous.hpp"
#include "cuda/common/statistics.cuh"
#include "norm_math.hpp"
#include "plan/conv_plan.hpp"

namespace atrous::cuda {

struct PackJob {
  plan::ConvShape shape;
  plan::ConvPlan plan;
  Array weight;
  bool for_input_gradient;
  Words* packed;
  Array bias;
  float* padded_bias;  // Optional.
};

/// Does nothing without a `table`.
struct NormJob {
  ChannelNorm* table = nullptr;
  int channels = 0;
  double eps = 0;
  Array gamma;
  Array beta;
  MutableArray running_mean;
  MutableArray running_var;
  const std::int64_t* batches_tracked = nullptr;  // Only for a cumulative average.
  double momentum = 0;
  PartialMoments batch;  // Only with batch statistics.
};

struct PrepareParams {
  PackJob pack;
  NormJob norm;
  int norm_blocks;
  int chunks;
  Divisor steps;
  Divisor tile_rows;
  Divisor products;
  Divisor depth_steps;
};

inline constexpr int prepare_threads = 256;

/// Threads run along taps first, as the weights do in memory.
template <class T>
__device__ void pack_chunk(const PrepareParams& params, int index) {
  const auto& [shape, plan, weight, for_input_gradient, packed, bias, padded_bias] = params.pack;
  const auto [plane_row, step] = params.steps.divide(index);
  const int plane = plane_row % 2;
  const auto [block, row] = params.tile_rows.divide(plane_row / 2);
  const auto [tile_depth, product] = params.products.divide(block);
  const auto [channel_tile, depth] = params.depth_steps.divide(tile_depth);

  // Folded, rows r and r + 8 of each 16 are one channel: they end up in the same thread.
  const int out_channel =
      channel_tile * plan.tile_channels + (plan.folded ? row / 16 * 8 + row % 8 : row);
  const int tap = plan::first_tap(step, shape.taps, plan.folded) + (plan.folded ? row / 8 % 2 : 0);
  const bool is_shared = plan.folded && shape.taps % 2 == 1 && tap == 1;

  if (padded_bias != nullptr && depth + product + step + plane == 0) {
    const int channel = channel_tile * plan.tile_rows + row;
    padded_bias[channel] = channel < shape.out_channels ? load_value_or(bias, channel, 0) : 0;
  }
  packed[((std::int64_t{block} * plan.steps + step) * 2 + plane) * plan.tile_rows + row] =
      make_chunk<T>([&](int i) {
        const int in_channel = (2 * depth + plane) * chunk_elements<T> + i;
        if (out_channel >= shape.out_channels || in_channel >= shape.in_channels) return 0.F;
        const std::int64_t at =
            for_input_gradient
                ? (std::int64_t{in_channel} * shape.out_channels + out_channel + 1) * shape.taps -
                      1 - tap
                : (std::int64_t{out_channel} * shape.in_channels + in_channel) * shape.taps + tap;
        float value = load_value(weight, at);
        if constexpr (std::is_same_v<T, float>) {
          value = split_part(value, second_operand_part(product));
          return is_shared ? value / 2 : value;
        } else {
          // Halving a subnormal is inexact, so the second step takes the remainder.
          value = element_of<T>(ptx::pack<T>(value, 0), 0);
          const float half = element_of<T>(ptx::pack<T>(value / 2, 0), 0);
          return !is_shared ? value : step == 1 && isfinite(value) ? value - half : half;
        }
      });
}

/// One warp to a channel.
__device__ inline void prepare_norm(const NormJob& job, int channel) {
  Moments moments{load_value_or(job.running_mean, channel, 0),
                  load_value_or(job.running_var, channel, 1)};
  const float gamma = load_value_or(job.gamma, channel, 1);
  const float beta = load_value_or(job.beta, channel, 0);
  const Moments running = moments;
  if (job.batch.sums != nullptr) moments = job.batch.combine(channel);
  if (lane_index() != 0) return;

  job.table[channel] = make_channel_norm(moments.mean, moments.variance, job.eps, gamma, beta);
  if (job.batch.count == 0) return;
  const double momentum =
      job.batches_tracked == nullptr ? job.momentum : 1 / static_cast<double>(*job.batches_tracked);
  const double variance = unbiased(moments.variance, job.batch.count);
  store_value(job.running_mean, channel,
              static_cast<float>(running_average(running.mean, moments.mean, momentum)));
  store_value(job.running_var, channel,
              static_cast<float>(running_average(running.variance, variance, momentum)));
}

template <class Arch, class T>
__global__ void __launch_bounds__(prepare_threads)
    prepare_kernel(const __grid_constant__ PrepareParams params) {
  // In this order: the convolution reads its input without waiting any further.
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  const int thread = static_cast<int>(blockIdx.x * prepare_threads + threadIdx.x);
  const int chunk = thread - params.norm_blocks * prepare_threads;
  if (chunk < 0) {
    if (thread / 32 < params.norm.channels) prepare_norm(params.norm, thread / 32);
  } else if (chunk < params.chunks) {
    pack_chunk<T>(params, chunk);
  }
}

template <class Arch, class T>
void launch_prepare(const PackJob& pack, const NormJob& norm, const Context& context) {
  const plan::ConvPlan& plan = pack.plan;
  const auto chunks = static_cast<int>(plan::packed_chunks(pack.shape, plan));
  const int norm_blocks = norm.table == nullptr ? 0 : ceil_div(norm.channels, prepare_threads / 32);
  launch<Arch, prepare_kernel<Arch, T>>(
      {norm_blocks + ceil_div(chunks, prepare_threads), prepare_threads}, context,
      PrepareParams{pack, norm, norm_blocks, chunks, Divisor(plan.steps), Divisor(plan.tile_rows),
                    Divisor(pack.shape.products), Divisor(plan.depth_steps)});
}

}  // namespace atrous::cuda
