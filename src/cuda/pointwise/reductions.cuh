// Small kernels that add up partial sums, always in the same order.
#pragma once

#include "cuda/pointwise/statistics.cuh"
#include "plan/weight_gradient_plan.hpp"

namespace atrous::cuda {

inline constexpr int reduction_warps = 8;

struct WeightSumParams {
  plan::ConvShape shape;
  plan::WeightGradientPlan plan;
  const float* partials;
  MutableArray dweight;
  MutableArray dbias;
  int sharing_warps;  // Those that divide the splits of the same 128 floats among them.
};

template <class Arch>
__global__ void __launch_bounds__(32 * reduction_warps)
    sum_weight_gradient_kernel(const __grid_constant__ WeightSumParams params) {
  __shared__ float4 warp_sums[reduction_warps][32];
  const auto& [shape, plan, partials, dweight, dbias, sharing_warps] = params;
  const int warp = warp_index();
  const std::int64_t at =
      ((std::int64_t{blockIdx.x} * reduction_warps + warp) / sharing_warps * 32 + lane_index()) * 4;
  const std::int64_t row = at / plan.padded_columns;
  const auto column = static_cast<int>(at % plan.padded_columns);
  const std::int64_t weight_rows = std::int64_t{shape.taps} * shape.in_channels;
  const bool exists = row < weight_rows + (dbias.data != nullptr) && column < shape.out_channels;
  ptx::await_previous_kernel();
  ptx::release_next_kernel();

  float4 sum{};
  const auto add = [&](float4 more) {
    sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
  };
#pragma unroll 8
  for (int split = warp % sharing_warps; exists && split < plan.splits * plan.rounds;
       split += sharing_warps) {
    add(*reinterpret_cast<const float4*>(partials + split * plan.partial_floats + at));
  }
  warp_sums[warp][lane_index()] = sum;
  __syncthreads();
  if (!exists || warp % sharing_warps != 0) return;
  for (int other = 1; other < sharing_warps; ++other) add(warp_sums[warp + other][lane_index()]);

  const float sums[4] = {sum.x, sum.y, sum.z, sum.w};
  const std::int64_t within = row % shape.in_channels * shape.taps + row / shape.in_channels;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column + i >= shape.out_channels) break;
    if (row == weight_rows) {
      store_value(dbias, column + i, sums[i]);
    } else {
      store_value(dweight, (column + i) * weight_rows + within, sums[i]);
    }
  }
}

template <class Arch>
void launch_sum_weight_gradient(WeightSumParams params, const Context& context) {
  const int splits = params.plan.splits * params.plan.rounds;
  params.sharing_warps = splits > 32 ? 8 : splits > 8 ? 2 : 1;
  const std::int64_t warps = ceil_div(params.plan.partial_floats, 128) * params.sharing_warps;
  launch<Arch, sum_weight_gradient_kernel<Arch>>(
      {ceil_div(warps, reduction_warps), 32 * reduction_warps}, context, params);
}

struct NormSumParams {
  const float2* sums;  // From GradientFinisher.
  int stretches;
  int channels;
  std::int64_t count;
  const ChannelNorm* norm;
  MutableArray dgamma;
  MutableArray dbeta;
  float* mean_gradients;
};

/// One block to a channel.
template <class Arch>
__global__ void __launch_bounds__(32 * reduction_warps)
    sum_norm_gradient_kernel(const __grid_constant__ NormSumParams params) {
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  const int channel = static_cast<int>(blockIdx.x);
  const float2* sums = params.sums + std::int64_t{channel} * params.stretches;
  double2 total{0, 0};
#pragma unroll 8
  for (int i = static_cast<int>(threadIdx.x); i < params.stretches; i += 32 * reduction_warps) {
    total.x += sums[i].x;
    total.y += sums[i].y;
  }
  total = sum_over_block<reduction_warps>(total);
  if (threadIdx.x != 0) return;
  const double dgamma = params.count == 0 ? 0 : total.y * params.norm[channel].inv_std;
  store_value(params.dbeta, channel, static_cast<float>(total.x));
  store_value(params.dgamma, channel, static_cast<float>(dgamma));
  const auto count = static_cast<double>(params.count);
  params.mean_gradients[channel] = static_cast<float>(total.x / count);
  params.mean_gradients[params.channels + channel] = static_cast<float>(dgamma / count);
}

struct MomentSumParams {
  PartialMoments partial;
  int channels;
  double* moments;      // Optional: means, then variances.
  MutableArray totals;  // Optional.
};

/// One warp to a channel.
template <class Arch>
__global__ void __launch_bounds__(32) sum_moments_kernel(const MomentSumParams params) {
  ptx::await_previous_kernel();
  const int channel = static_cast<int>(blockIdx.x);
  const Moments moments = params.partial.combine(channel, 32);
  if (threadIdx.x != 0) return;
  store_value(params.totals, channel,
              static_cast<float>(moments.mean * static_cast<double>(params.partial.count)));
  if (params.moments == nullptr) return;
  params.moments[channel] = moments.mean;
  params.moments[params.channels + channel] = moments.variance;
}

}  // namespace atrous::cuda
