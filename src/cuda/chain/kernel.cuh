// The chain kernel. A block is one warpgroup, and takes one tile through all steps: its results
// stay in registers, and pass through shared memory only as the next step's operand. Two blocks
// share a multiprocessor, so that one multiplies while the other does all else.
#pragma once

#include "cuda/chain/multiply.cuh"
#include "cuda/chain/multiply_wide.cuh"
#include "cuda/chain/range.cuh"
#include "cuda/chain/transfer.cuh"

namespace atrous::cuda::chains {

/// A step's constants for the thread's two channels.
struct ChannelPair {
  Channel at[2];

  template <int Fold>
  __device__ ChannelPair(const Job& job, int step, const Share<Fold>& share) {
    const int offset = job.steps[min(step, job.step_count - 1)].packed;
    const auto* const table = reinterpret_cast<const Channel*>(job.packed + offset);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Channel* const entry = table + share.channel(half);
      const float4 norm = __ldcg(reinterpret_cast<const float4*>(&entry->mean));
      const float2 output = __ldcg(reinterpret_cast<const float2*>(&entry->weight_unit));
      at[half] = {norm.x, norm.y, norm.z, norm.w, output.x, output.y};
    }
  }
};

/// factor * value + offset, for each of the thread's two channels.
struct Affine {
  float factors[2]{1, 1};
  float offsets[2]{};

  /// This, and then the norm.
  [[nodiscard]] __device__ Affine then(const ChannelPair& norm) const {
    Affine both;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Channel& channel = norm.at[half];
      both.factors[half] = factors[half] * channel.scale;
      both.offsets[half] = fmaf(offsets[half] - channel.mean, channel.scale, channel.shift);
    }
    return both;
  }
  __device__ __forceinline__ void apply(Values& values, int group_count) const {
    for_each_value(group_count, [&](int i) {
      values[i] = fmaf(values[i], factors[half_of(i)], offsets[half_of(i)]);
    });
  }
};

/// The cells of all steps of a tile. Each lane works out those of one, and keeps them in a word.
class TileCells {
 public:
  TileCells() = default;
  __device__ TileCells(const Job& job, Tile tile, int fold) {
    const auto cells =
        StepCells::of(job.details[min(lane_index(), job.step_count - 1)], tile, fold);
    word_ = cells.inputs.first | cells.inputs.end << 10 | cells.input_groups << 20 |
            cells.result_groups << 24;
  }
  /// Without `results`.
  __device__ StepCells of(int step) const {
    const int word = __shfl_sync(all_lanes, word_, step);
    return {.results = {},
            .inputs = {word & 1023, word >> 10 & 1023},
            .input_groups = word >> 20 & 15,
            .result_groups = word >> 24};
  }

 private:
  int word_ = 0;
};

template <int Fold>
__global__ void __launch_bounds__(threads, 2) chain_kernel(const __grid_constant__ Job job) {
  extern __shared__ Shared chain_shared[];
  Shared& shared = chain_shared[0];
  const Share<Fold> share;
  const Tile tile = job.tile(static_cast<int>(blockIdx.x));
  const auto mover = [&](int transfer) { return Mover<Fold>(job, transfer, tile, share, shared); };
  WeightRing ring(job, shared, share.warp);
  // One block's wait is enough to hold back the next launch, and this one's end.
  if (!job.is_independent || blockIdx.x + 1 == gridDim.x) ptx::await_previous_kernel();
  ptx::release_next_kernel();

  // The first step fills the last slot.
  for (int slot = 1; slot < job.slots; ++slot) ring.refill();
  ChannelPair next(job, 0, share);
  Values kept;
  TileCells tile_cells;
  mover(0).load(kept, [&] { tile_cells = TileCells(job, tile, Fold); });

  // What `values` still lack is `pending`, and goes into the next norm. An input can be more exact
  // than that norm's one rounding, so it loses its mean first.
  Values values;
  Affine pending{.offsets = {next.at[0].mean, next.at[1].mean}};
  for_each_value(groups, [&](int i) { values[i] = kept[i] - pending.offsets[half_of(i)]; });

#pragma unroll 1
  for (int index = 0; index < job.step_count; ++index) {
    const Step& step = job.steps[index];
    const StepCells cells = tile_cells.of(index);
    const ChannelPair channels = next;
    if (step.moves.keeps) {
      copy(values, kept);
    } else if (step.moves.recalls || step.load != no_transfer) {
      if (step.moves.recalls) copy(kept, values);
      if (step.load != no_transfer) mover(step.load).load(kept, [] {});
    }

    // values = pad(norm(values)). After that, all warps have left the previous step.
    if (step.has_norm) pending.then(channels).apply(values, cells.input_groups);
    const bool has_wide_weights = isnan(channels.at[0].weight_unit + channels.at[1].weight_unit);
    const OperandRange range = pad_and_measure(values, cells.input_groups, share.mask(cells.inputs),
                                               has_wide_weights, shared, share.warp);
    ring.refill();

    // pending(values) = conv(pre(values)) + bias
    pending = {.offsets = {channels.at[0].bias, channels.at[1].bias}};
    if (range.fits) {
      stage_halves(values, cells.input_groups, step.pre_slope, range.scale.factor(), share, shared);
      next = ChannelPair(job, index + 1, share);
      multiply<Fold>(values, cells.result_groups, step, ring, shared);
      pending.factors[0] = range.scale.unit() * channels.at[0].weight_unit;
      pending.factors[1] = range.scale.unit() * channels.at[1].weight_unit;
    } else {
      const StepDetails& details = job.details[index];
      stage_floats(values, details.in_channels, step.pre_slope,
                   {channels.at[0].unit, channels.at[1].unit}, share, shared);
      multiply_wide(values, details, share, shared);
      skip_weights(step, ring);
      next = ChannelPair(job, index + 1, share);
    }
    if (step.leaves_sums) continue;

    // values = post(mid(pending(values)) + residual)
    std::exchange(pending, {}).apply(values, cells.result_groups);
    activate(values, cells.result_groups, step.mid);
    if (step.moves.adds_kept) {
      for_each_value(cells.result_groups, [&](int i) { values[i] += kept[i]; });
    }
    if (is_identity(step.post) && step.store == no_transfer) continue;
    activate(values, cells.result_groups, step.post);
    if (step.store != no_transfer) mover(step.store).store(values);
  }
}

}  // namespace atrous::cuda::chains
