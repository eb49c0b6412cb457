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
  int row_bits;  // A block has 1 << row_bits rows. Its teams divide each one's splits among them.
};

/// A team of eight threads reads this many columns of a partial result's row.
inline constexpr int team_columns = 32;
inline constexpr int reduction_teams = 32 * reduction_warps / (team_columns / 4);

/// Partial results run along the output channels, and the weights across them. So a block takes
/// rows that are neighbours in the weights, and turns its tile in shared memory.
template <class Arch>
__global__ void __launch_bounds__(32 * reduction_warps)
    sum_weight_gradient_kernel(const __grid_constant__ WeightSumParams params) {
  __shared__ float team_sums[reduction_teams][team_columns + 1];
  const auto& [shape, plan, partials, dweight, dbias, row_bits] = params;
  const int rows = 1 << row_bits;
  const int sharing_teams = reduction_teams >> row_bits;
  const unsigned column_tiles = ceil_div(shape.out_channels, team_columns);
  const auto first_column = static_cast<int>(blockIdx.x % column_tiles) * team_columns;
  const std::int64_t first_row = std::int64_t{blockIdx.x / column_tiles} * rows;
  const std::int64_t bias_row = std::int64_t{shape.taps} * shape.in_channels;
  const std::int64_t end_row = bias_row + (dbias.data != nullptr);
  const auto thread = static_cast<int>(threadIdx.x);

  const int team = thread / (team_columns / 4);
  const int quad = thread % (team_columns / 4) * 4;
  const std::int64_t read = first_row + (team & (rows - 1));
  const bool exists = read < end_row && first_column + quad < shape.out_channels;
  const std::int64_t partial_row =
      read == bias_row ? read : read % shape.taps * shape.in_channels + read / shape.taps;
  const std::int64_t at = partial_row * plan.padded_columns + first_column + quad;
  ptx::await_previous_kernel();
  ptx::release_next_kernel();

  float4 sum{};
#pragma unroll 8
  for (int split = team >> row_bits; exists && split < plan.splits * plan.rounds;
       split += sharing_teams) {
    const float4 more =
        *reinterpret_cast<const float4*>(partials + split * plan.partial_floats + at);
    sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
  }
  const float sums[4] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) team_sums[team][quad + i] = sums[i];
  __syncthreads();

  const int row = thread & (rows - 1);
  const std::int64_t written = first_row + row;
  if (written >= end_row) return;
  const int columns = min(team_columns, shape.out_channels - first_column);
  for (int column = thread >> row_bits; column < columns;
       column += (32 * reduction_warps) >> row_bits) {
    float total = team_sums[row][column];
    for (int other = row + rows; other < reduction_teams; other += rows)
      total += team_sums[other][column];
    if (written == bias_row) {
      store_value(dbias, first_column + column, total);
    } else {
      store_value(dweight, (first_column + column) * bias_row + written, total);
    }
  }
}

template <class Arch>
void launch_sum_weight_gradient(WeightSumParams params, const Context& context) {
  const plan::ConvShape& shape = params.shape;
  const int splits = params.plan.splits * params.plan.rounds;
  params.row_bits = splits > 32 ? 2 : splits > 8 ? 4 : 5;
  const std::int64_t row_tiles =
      ceil_div(std::int64_t{shape.taps} * shape.in_channels + 1, 1 << params.row_bits);
  launch<Arch, sum_weight_gradient_kernel<Arch>>(
      {row_tiles * ceil_div(shape.out_channels, team_columns), 32 * reduction_warps}, context,
      params);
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
