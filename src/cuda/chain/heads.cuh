// Layers with few output channels, which would leave most of wgmma's rows empty. Each lane works
// out whole cells from a tile of floats in shared memory, and leaves them in its first rows.
#pragma once

#include "cuda/chain/shared.cuh"
#include "cuda/core/parameter.cuh"

namespace atrous::cuda::chains {

/// Calls `work` with each of the lane's cells in the first row, and then loads the results.
template <int Fold, class Work>
__device__ __forceinline__ void finish_head(Values& sums, int group_count, int channels,
                                            const Share<Fold>& share, Shared& shared, Work work) {
  __syncthreads();
#pragma unroll 1
  for (int first = share.warp * 32; first < group_count * group_columns * Fold; first += threads) {
    work(shared.operand + first + lane_index());
  }
  __syncthreads();
  for_each_in_rows(group_count, share, shared, [&](int i, const float& place) {
    sums[i] = half_of(i) == 0 && share.channel(0) < channels ? place : 0;
  });
  __syncthreads();
}

/// Form::stacked: each output is the sum of several rows, each from its own first tap on.
template <int Fold>
__device__ __forceinline__ void add_stacked_rows(Values& sums, int group_count,
                                                 const float (&factors)[2], const StepDetails& step,
                                                 const Share<Fold>& share, Shared& shared) {
  __syncthreads();
  for_each_in_rows(group_count, share, shared,
                   [&](int i, float& place) { place = sums[i] * factors[half_of(i)]; });
  const WeightLayout& layout = step.layout;
  const int level_floats = step.out_channels * float_row<Fold>;
  const int hop = level_floats + layout.taps * layout.spacing;
  const int last_level = layout.levels - 1;
  const int last = last_level * level_floats + layout.first_tap_of(last_level) * layout.spacing;
  finish_head(sums, group_count, step.out_channels, share, shared, [&](float* cell) {
#pragma unroll 1
    for (int output = 0; output < step.out_channels; ++output, cell += float_row<Fold>) {
      float sum = cell[last];
#pragma unroll 8
      for (int level = 0; level < last_level; ++level) {
        const int place = level * hop;
        sum += cell[place];
      }
      *cell = sum;
    }
  });
}

/// Form::exact: a pointwise layer in float32, from the caller's own weights and staged floats.
template <int Fold>
__device__ __forceinline__ void multiply_exactly(Values& sums, int group_count,
                                                 const StepDetails& step, const Share<Fold>& share,
                                                 Shared& shared) {
  constexpr int thread_weights = rows / Fold * head_channels / threads;
  const auto thread = static_cast<int>(threadIdx.x);
  const auto weight_at = [&](int i) {
    const int input = (thread + i * threads) / head_channels;
    const int output = thread % head_channels;
    return Parameter(step.weight, output * step.in_channels + input,
                     input < step.in_channels && output < step.out_channels);
  };
  Parameter weights[thread_weights];
#pragma unroll
  for (int i = 0; i < thread_weights; ++i) weights[i] = weight_at(i);
#pragma unroll
  for (int i = 0; i < thread_weights; ++i) {
    shared.operand[float_tile + thread + i * threads] = weights[i].value();
  }

  finish_head(sums, group_count, step.out_channels, share, shared, [&](float* cell) {
    float outputs[head_channels]{};
#pragma unroll 4
    for (int input = 0; input < step.in_channels; ++input) {
      const float value = cell[input * float_row<Fold>];
      const int first_weight = float_tile + input * head_channels;
      const float* const of_input = shared.operand + first_weight;
#pragma unroll
      for (int o = 0; o < head_channels; ++o) outputs[o] = fmaf(of_input[o], value, outputs[o]);
    }
#pragma unroll
    for (int o = 0; o < head_channels; ++o) cell[o * float_row<Fold>] = outputs[o];
  });
}

}  // namespace atrous::cuda::chains
