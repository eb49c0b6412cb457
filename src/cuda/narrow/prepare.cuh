// Works out a layer's terms, and packs its weights. A block takes one of the result's channels, and
// eight of its threads one of the window's. Parameters are loaded before the wait: one of our
// kernels always comes first, and has waited for whatever wrote them.
#pragma once

#include "cuda/core/parameter.cuh"
#include "cuda/narrow/rows.cuh"
#include "cuda/narrow/terms.cuh"
#include "norm_math.hpp"
#include "training/narrow_kernels.hpp"

namespace atrous::cuda::narrows {

inline constexpr int channel_lanes = threads / channels;

__device__ inline int own_channel() { return static_cast<int>(threadIdx.x) / channel_lanes; }
__device__ inline int own_lane() { return static_cast<int>(threadIdx.x) % channel_lanes; }
__device__ inline bool records() { return blockIdx.x == 0 && own_lane() == 0; }

/// A thread's share of the block's weights. Making it starts their loads.
class RowWeights {
 public:
  __device__ RowWeights(const Problem& problem, Array weights, Direction direction)
      : taps_(static_cast<int>(problem.kernel_size)) {
    const bool is_forward = direction == Direction::forward;
    const int row = static_cast<int>(blockIdx.x);
    const int output = is_forward ? row : own_channel();
    const int input = is_forward ? own_channel() : row;
    const bool exists = output < problem.out_channels && input < problem.in_channels;
    const int first = (output * static_cast<int>(problem.in_channels) + input) * taps_;
    unrolled<count>([&](int i) {
      loaded_[i] = {weights, first + (is_forward ? tap(i) : taps_ - 1 - tap(i)),
                    exists && tap(i) < taps_};
    });
  }

  /// `gain` is that of the thread's channel.
  __device__ void pack(float gain, float bias, const Prepared& prepared) const {
    constexpr int least = -252;
    __shared__ int warp_exponents[warps];
    const int shift = -ilogbf(gain);
    float largest = 0;
    unrolled<count>([&](int i) { largest = fmaxf(largest, finite_magnitude(loaded_[i].value())); });
    int exponent = largest_over_lanes(largest > 0 ? ilogbf(largest) + shift - top_exponent : least);
    if (lane_index() == 0) warp_exponents[threadIdx.x / 32] = exponent;
    __syncthreads();
    exponent = max(largest_over_lanes<warps>(warp_exponents[lane_index() % warps]), least);

    const int row = static_cast<int>(blockIdx.x);
    unrolled<count>([&](int i) {
      const int index = ((tap(i) * planes + own_channel() / 8) * channels + column_of(row)) * 8 +
                        own_channel() % 8;
      if (tap(i) < taps_)
        prepared.weights[index] = __float2half(scalbnf(loaded_[i].value(), shift - exponent));
    });
    if (threadIdx.x != 0) return;
    prepared.terms->results[row] = {{scalbnf(1, exponent / 2), scalbnf(1, exponent - exponent / 2)},
                                    bias};
  }

 private:
  static constexpr int count = ceil_div(max_taps, channel_lanes);

  __device__ static int tap(int i) { return own_lane() + i * channel_lanes; }

  int taps_;
  Parameter loaded_[count];
};

struct ForwardPreparation {
  Problem problem;
  Forward job;
  const double* moments;  ///< In place of the job's sums.
  Prepared prepared;
};

struct Moments {
  double mean;
  double variance;
};

__device__ inline Moments own_moments(const ForwardPreparation& work) {
  const int channel = min(own_channel(), static_cast<int>(work.problem.in_channels) - 1);
  if (work.job.x_sums.data == nullptr) {
    return {work.moments[channel], work.moments[work.problem.in_channels + channel]};
  }
  const auto [sums, count] = work.job.x_sums;
  const MomentSums* const parts = sums + std::int64_t{channel} * count;
  MomentSums total{};
  for_each_part<17>(parts, own_lane(), count, channel_lanes, [&](MomentSums part) {
    total.values += part.values;
    total.squares += part.squares;
  });
  const double share = 1 / static_cast<double>(work.problem.batch * work.problem.length);
  const double mean = sum_over_lanes<1, channel_lanes>(total.values) * share;
  const double variance = sum_over_lanes<1, channel_lanes>(total.squares) * share - mean * mean;
  return {mean, variance < 0 ? 0 : variance};
}

template <class Arch>
__global__ void __launch_bounds__(threads)
    prepare_forward_kernel(const __grid_constant__ ForwardPreparation work) {
  const Problem& problem = work.problem;
  const ForwardArgs& args = work.job.args;
  const int channel = own_channel();
  const bool exists = channel < problem.in_channels;
  const RowWeights weights(problem, args.weight, Direction::forward);
  const Parameter bias(args.bias, static_cast<int>(blockIdx.x), blockIdx.x < problem.out_channels);
  const Parameter gamma(args.gamma, channel, exists);
  const Parameter beta(args.beta, channel, exists);
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  const Parameter running_mean(args.running_mean, channel, exists && records());
  const Parameter running_var(args.running_var, channel, exists && records());
  const bool counts = records() && args.batches_tracked != nullptr;
  const std::int64_t batches = counts ? *args.batches_tracked + 1 : 1;

  const auto [mean, variance] = own_moments(work);
  const std::int64_t count = problem.batch * problem.length;
  const ChannelNorm norm =
      make_channel_norm(mean, variance, problem.eps, gamma.value(1), beta.value());
  // One value can hold all of the variance, with what the sums lose to rounding and underflow.
  const double lost = 0x1p-46 * mean * mean + 0x1p-149;
  const auto reach = static_cast<float>(sqrt((variance + lost) * static_cast<double>(count)));
  const OperandTerms terms = activation_terms(norm, reach, problem.pre);
  weights.pack(terms.gain, bias.value(), work.prepared);
  if (!records()) return;

  work.prepared.terms->window[channel] = terms;
  work.job.saved->norms[channel] = norm;
  work.job.saved->reaches[channel] = reach;
  if (counts && channel == 0) *args.batches_tracked = batches;
  if (!exists) return;
  const double momentum = args.momentum.value_or(1 / static_cast<double>(batches));
  store_value(args.running_mean, channel,
              static_cast<float>(running_average(running_mean.value(), mean, momentum)));
  store_value(args.running_var, channel,
              static_cast<float>(
                  running_average(running_var.value(), unbiased(variance, count), momentum)));
}

/// Each block of `largest_kernel` takes every `largest_parts`th tile.
inline constexpr int largest_parts = 512;

struct LargestJob {
  Rows dy;
  int channel_count;
  int length;
  Divisor sample_tiles;
  int tiles;
  float* largest;  ///< (channel, part)
};

/// For a dy that no narrow layer has made.
template <class Arch>
__global__ void __launch_bounds__(threads) largest_kernel(const __grid_constant__ LargestJob job) {
  __shared__ float halves[2][channels];
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  float largest = 0;
  for (int tile = static_cast<int>(blockIdx.x); tile < job.tiles; tile += largest_parts) {
    const auto [sample, along] = job.sample_tiles.divide(tile);
    const Values dy =
        Part({sample, 0, job.length}, along * tile_positions, job.channel_count).load(job.dy);
    for (const float value : dy.at) largest = fmaxf(largest, finite_magnitude(value));
  }
  largest = largest_over_lanes<4>(largest);
  if (lane_index() % 4 == 0) halves[own_half()][lane_channel()] = largest;
  __syncthreads();
  if (threadIdx.x >= channels) return;
  job.largest[threadIdx.x * largest_parts + blockIdx.x] =
      fmaxf(halves[0][threadIdx.x], halves[1][threadIdx.x]);
}

struct BackwardPreparation {
  Problem problem;
  Backward job;
  const float* largest;  ///< Of dy: (channel, part).
  int parts;
  Prepared prepared;
};

template <class Arch>
__global__ void __launch_bounds__(threads)
    prepare_backward_kernel(const __grid_constant__ BackwardPreparation work) {
  const Problem& problem = work.problem;
  const Backward& job = work.job;
  const int channel = own_channel();
  const RowWeights weights(problem, job.args.weight, Direction::backward);
  const ChannelNorm own_norm = job.saved->norms[channel];
  const float own_reach = job.saved->reaches[channel];
  ptx::await_previous_kernel();
  ptx::release_next_kernel();

  OperandTerms owed{};
  float owed_bound = 0;
  if (job.owed.y.data != nullptr && channel < problem.out_channels) {
    const ChannelNorm norm = job.owed.saved->norms[channel];
    const float* const means = job.owed.handover->mean_gradients + channel;
    owed = {norm.mean, -norm.scale * norm.inv_std * means[problem.out_channels],
            -norm.scale * means[0]};
    owed_bound = fmaf(fabsf(owed.scale), job.owed.saved->reaches[channel], fabsf(owed.shift));
  }
  float largest = 0;
  for_each_part<32>(work.largest + std::int64_t{channel} * work.parts, own_lane(), work.parts,
                    channel_lanes, [&](float part) { largest = fmaxf(largest, part); });
  owed.gain = gain_for(largest_over_lanes<channel_lanes>(largest) + owed_bound);
  weights.pack(owed.gain, 0, work.prepared);
  if (!records()) return;
  work.prepared.terms->window[channel] = owed;
  work.prepared.terms->tile[channel] = activation_terms(own_norm, own_reach, problem.pre);
}

}  // namespace atrous::cuda::narrows
