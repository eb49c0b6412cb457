// What comes before each convolution: packing the weights, and working out the norm and its running
// statistics. Nothing is cached, as weights change without notice. Small layers do this inside the
// convolution kernel, and others in a kernel of its own.
#pragma once

#include "atrous/atrous.hpp"
#include "cuda/pointwise/statistics.cuh"
#include "cuda/stage/compact_range.cuh"
#include "cuda/weights/pack.cuh"
#include "norm_math.hpp"

namespace atrous::cuda {

struct NormJob {
  ChannelNorm* table = nullptr;  // Null without a norm.
  bool is_given = false;         // The table is an input, and the rest is ignored.
  double eps = 0;
  Array gamma;
  Array beta;
  MutableArray running_mean;
  MutableArray running_var;
  const std::int64_t* batches_tracked = nullptr;  // Only for a cumulative average.
  double momentum = 0;
  PartialMoments batch;                  // Only with batch statistics.
  ChannelNorm* compact_table = nullptr;  // The same norms, scaled for fp16.
};

__device__ inline void update_running_statistics(const NormJob& job, int channel, Moments running,
                                                 Moments batch) {
  const double momentum =
      job.batches_tracked == nullptr ? job.momentum : 1 / static_cast<double>(*job.batches_tracked);
  const double mean = running_average(running.mean, batch.mean, momentum);
  const double variance =
      running_average(running.variance, unbiased(batch.variance, job.batch.count), momentum);
  store_value(job.running_mean, channel, static_cast<float>(mean));
  store_value(job.running_var, channel, static_cast<float>(variance));
}

/// The work comes in items, one to a thread: first whole warps for the norm, then the weights.
struct Preparation {
  plan::ConvShape shape;
  plan::ConvPlan plan;
  PackJob pack;
  NormJob norm;
  Words* packed_weights;  // Unless the plan is self-prepared.
  int norm_lane_bits;     // A power of two of lanes share a channel: no cold, slow division.
  int norm_items;

  Preparation(const plan::ConvShape& conv_shape, const plan::ConvPlan& conv_plan, Array weight,
              plan::PlaneOrder order, const NormJob& norm_job, Words* packed)
      : shape(conv_shape),
        plan(conv_plan),
        pack(shape, plan, weight, order),
        norm(norm_job),
        packed_weights(packed),
        norm_lane_bits(norm.batch.least_lane_bits()),
        norm_items(
            norm.table == nullptr && !plan.self_prepared
                ? 0
                : round_up(round_up(shape.in_channels, plan::depth_channels(plan.operand_bytes))
                               << norm_lane_bits,
                           32)) {}
};

/// A line to a thread. Safe while the previous kernel still runs, as the L2 cache is coherent.
__device__ inline void prefetch_array(Array array, std::int64_t count, int thread) {
  const std::int64_t byte = std::int64_t{thread} * plan::line_bytes;
  ptx::prefetch_to_l2_if(array.data != nullptr && byte < count * size_of(array.type),
                         reinterpret_cast<std::uintptr_t>(array.data) + byte);
}

__device__ inline void prefetch_parameters(const Preparation& work, int thread) {
  const auto prefetch = [&](Array array, std::int64_t count) {
    prefetch_array(array, count, thread);
  };
  const int channels = work.shape.in_channels;
  prefetch(work.pack.weight, std::int64_t{channels} * work.shape.out_channels * work.shape.taps);
  if (thread >= channels) return;
  prefetch(work.norm.gamma, channels);
  prefetch(work.norm.beta, channels);
  prefetch(work.norm.running_mean, channels);
  prefetch(work.norm.running_var, channels);
}

/// Called by whole warps, for channels in the order of their planes. Only one block may record a
/// channel.
__device__ inline ChannelNorm prepare_norm(const Preparation& work, int item, bool records) {
  constexpr ChannelNorm identity{0, 1, 0, 1};
  const NormJob& job = work.norm;
  const int lanes = 1 << work.norm_lane_bits;
  const bool exists = item < work.shape.in_channels * lanes;
  const int place = exists ? item >> work.norm_lane_bits : 0;
  const int channel = work.pack.order.channel_at(place);
  if (job.table == nullptr) return identity;
  if (job.is_given) return exists ? job.table[channel] : identity;

  const bool is_batch = job.batch.sums != nullptr;
  const LoadedValue gamma(job.gamma, channel, 1);
  const LoadedValue beta(job.beta, channel, 0);
  const LoadedValue mean(is_batch && !records ? Array{} : job.running_mean, channel, 0);
  const LoadedValue variance(is_batch && !records ? Array{} : job.running_var, channel, 1);
  const Moments moments =
      is_batch ? job.batch.combine(channel, lanes) : Moments{mean.get(), variance.get()};
  if (!exists) return identity;
  const ChannelNorm norm =
      make_channel_norm(moments.mean, moments.variance, job.eps, gamma.get(), beta.get());
  if (records && item == place * lanes) {
    job.table[channel] = norm;
    if (job.compact_table != nullptr) {
      const float scale = power_of_two(-input_unit_exponent(gamma.get(), beta.get()));
      job.compact_table[channel] = {norm.mean, norm.scale * scale, norm.shift * scale};
    }
    if (job.batch.count > 0)
      update_running_statistics(job, channel, {mean.get(), variance.get()}, moments);
  }
  return norm;
}

/// The statistics and prepare kernels let the next one start only once x and the parameters are
/// ready. Prepare would also take over 1 us longer with the convolution starting beside it.
__device__ inline void await_inputs(const NormJob& norm) {
  if (norm.batch.sums == nullptr) ptx::await_previous_kernel();
}

/// Items of the norm or the weights, one to a thread.
template <class T, bool Split, bool Transposed>
__device__ void prepare_item(const Preparation& work, int thread) {
  if (const int item = thread - work.norm_items; item < 0) {
    ptx::await_previous_kernel();
    prepare_norm(work, thread, true);
  } else if (item < work.pack.items) {
    pack_item<T, Split, Transposed>(work.shape, work.plan, work.pack, item, work.packed_weights);
  }
}

/// Unused shared memory stops the blocks crowding onto the first multiprocessors to fall idle.
template <class Arch>
Grid spread_grid(int blocks, int threads, const plan::Machine& machine) {
  const int sharing = ceil_div(blocks, machine.multiprocessors);
  return {blocks, threads, Arch::is_hopper ? machine.shared_bytes / sharing * 7 / 8 : 0};
}

inline constexpr int prepare_threads = 128;

template <class Arch, class T, bool Split, bool Transposed>
__global__ void __launch_bounds__(prepare_threads)
    prepare_kernel(const __grid_constant__ Preparation work) {
  const auto thread = static_cast<int>(blockIdx.x * prepare_threads + threadIdx.x);
  prefetch_parameters(work, thread);
  await_inputs(work.norm);
  ptx::release_next_kernel();  // In this order: see await_inputs.
  prepare_item<T, Split, Transposed>(work, thread);
}

template <class Arch, class T, bool Split, bool Transposed>
void launch_prepare(const Preparation& work, const plan::Machine& machine, const Context& context) {
  const int blocks = ceil_div(work.norm_items + work.pack.items, prepare_threads);
  launch<Arch, prepare_kernel<Arch, T, Split, Transposed>>(
      spread_grid<Arch>(blocks, prepare_threads, machine), context, work);
}

}  // namespace atrous::cuda
