// The chain kernel. A block is one warpgroup, and takes one tile through all steps: its results
// stay in registers, and pass through shared memory only as the next step's operand. Two blocks
// share a multiprocessor, so that one multiplies while the other does all else.
#pragma once

#include "cuda/chain/gates.cuh"
#include "cuda/chain/heads.cuh"
#include "cuda/chain/multiply.cuh"
#include "cuda/chain/multiply_wide.cuh"
#include "cuda/chain/pointwise.cuh"
#include "cuda/chain/stage.cuh"
#include "cuda/chain/transfer.cuh"

namespace atrous::cuda::chains {

/// Whether the condition holds in all threads. The vote tells the compiler that no warp diverges.
__device__ inline bool sync_and_agree(bool condition) {
  return __any_sync(all_lanes, __syncthreads_and(condition ? 1 : 0)) != 0;
}

template <int Fold, Gating Mode, bool HasPointwise = false>
__global__ void __launch_bounds__(threads, 2) chain_kernel(const __grid_constant__ Job job) {
  extern __shared__ Shared chain_shared[];
  Shared& shared = chain_shared[0];
  const Share<Fold> share;
  const Tile tile = job.tile(static_cast<int>(blockIdx.x));
  const auto mover = [&](int transfer) { return Mover<Fold>(job, transfer, tile, share, shared); };
  const auto keeper = [&](const Gates& gates) { return GateKeeper(job, gates, tile, share); };
  WeightRing ring(job, shared, share.warp);
  // One block's wait is enough to hold back the next launch, and this one's end.
  if (!job.is_independent || blockIdx.x + 1 == gridDim.x) ptx::await_previous_kernel();
  ptx::release_next_kernel();

  // The first step fills the last slot.
  for (int slot = 1; slot < job.slots; ++slot) ring.refill();
  const ChannelTables tables(job, share);
  EarlyTerms early[2];
  tables.load(0, early);
  float early_units[2]{};
  if constexpr (HasPointwise) tables.load(0, &Channel::unit, early_units);
  Values kept;
  mover(0).load(kept, [&] { ThreadCells::list<Fold>(job, tile, shared); });
  ThreadCells cells(0, share, shared);
  const unsigned place = place_in_planes(share);

  // What `values` still lack is `pending`, and goes into the next norm. An input can be more exact
  // than that norm's one rounding, so it loses its mean first.
  Values values;
  Affine pending{.offsets = {early[0].mean, early[1].mean}};
  for_each_value(groups, [&](int i) { values[i] = kept[i] - pending.offsets[half_of(i)]; });

  float guess = first_guess;
#pragma unroll 1
  for (int index = 0; index < job.step_count; ++index) {
    const Step& step = job.steps[index];
    const StepDetails& details = job.details[index];
    const auto& [pre_gates, mid_gates] = job.gates[index];
    const StepPointwise& own = job.pointwise.of_steps[index];
    const PointwiseRunner pointwise(job, details, share);
    const GroupCounts counts = cells.groups();
    if (step.moves.keeps) {
      copy(values, kept);
    } else if (step.moves.recalls || step.load != no_transfer) {
      if (step.moves.recalls) copy(kept, values);
      if (step.load != no_transfer) mover(step.load).load(kept, [] {});
    }

    // operand = factor * pad(pre(pointwise(norm(pending(values)))))
    Affine norm = pending.then(early);
    std::conditional_t<HasPointwise, FadedExtremes, Extremes> gauge;
    if constexpr (HasPointwise) {
      if (own.pre != own.mid) {
        norm.times(early_units).apply(values, counts.inputs);
        norm = {{reciprocal_of_power(early_units[0]), reciprocal_of_power(early_units[1])}};
        if (own.fades) gauge = FadedExtremes::before(values, counts.inputs, cells);
#pragma unroll 1
        for (int i = own.pre; i < own.mid; ++i) pointwise.on_inputs(i, values, counts.inputs);
      }
    }
    if (Mode == Gating::records && pre_gates.exist()) {
      keeper(pre_gates).record(values, counts.inputs, norm, job.recorded(details, tile).inputs);
    } else if (Mode == Gating::replays && pre_gates.exist()) {
      keeper(pre_gates).pass(values, counts.inputs, keeper(pre_gates).load());
    }
    const Stager stager{values, norm, cells, counts.inputs, step.pre, gauge};
    // Rare passes load the cells anew, or the first pass would save its tests of them.
    const auto again = [&] {
      return Stager{values, norm, {index, share, shared}, counts.inputs, step.pre, gauge};
    };
    const SharedAddress planes = address_of(shared.operand) + index % 2 * half_operand_bytes;
    const bool takes_halves =
        !isnan(early[0].weight_unit + early[1].weight_unit) && step.form != Form::exact;
    float factor = guess;
    const auto stage_to_fit = [&](Extremes extremes) {
      extremes.widen(share.warp, shared);
      factor = extremes.are_zero() ? 1 : extremes.scale().factor();
      guess = next_guess(extremes.scale());
      const bool is_finite = again().as_halves(factor, planes + place).scale().is_valid();
      return sync_and_agree(takes_halves && is_finite && extremes.fit_when_scaled());
    };
    bool has_halves = false;
    if constexpr (Mode == Gating::replays) {
      has_halves = stage_to_fit(stager.measure_channels());
    } else {
      has_halves =
          sync_and_agree(stager.as_halves(factor, planes + place).fit_halves() && takes_halves);
      if (!has_halves && sync_and_agree(takes_halves)) [[unlikely]] {
        has_halves = stage_to_fit(again().measure());
      }
    }

    // pending(values) = conv(operand) + bias
    const float unit = reciprocal_of_power(factor);
    pending = {.factors = {unit * early[0].weight_unit, unit * early[1].weight_unit}};
    tables.load(step.packed, &Channel::bias, pending.offsets);
    tables.load(step.next_packed, early);
    if constexpr (HasPointwise) tables.load(step.next_packed, &Channel::unit, early_units);
    cells = ThreadCells(min(index + 1, max_steps - 1), share, shared);
    const bool replays_mid = Mode == Gating::replays && mid_gates.exist();
    const LoadedGates loaded = replays_mid ? keeper(mid_gates).load() : LoadedGates{};
    if (has_halves) [[likely]] {
      multiply<Fold>(values, counts.results, step, ring, planes);
      if (step.form == Form::stacked) [[unlikely]] {
        add_stacked_rows(values, counts.results, pending.factors, details, share, shared);
        pending.factors[0] = pending.factors[1] = 1;
      }
    } else {
      float units[2];
      tables.load(step.packed, &Channel::unit, units);
      again().as_floats(units, details.in_channels, share, shared);
      if (step.form == Form::exact) {
        multiply_exactly(values, counts.results, details, share, shared);
      } else {
        multiply_wide(values, details, share, shared);
      }
      skip_weights(step, ring);
      pending.factors[0] = pending.factors[1] = 1;
    }
    if (replays_mid) keeper(mid_gates).pass(values, counts.results, loaded);
    if (Mode == Gating::records && mid_gates.exist()) {
      keeper(mid_gates).record(values, counts.results, pending,
                               job.recorded(details, tile).results);
    }
    if (step.leaves_sums) continue;

    // values = pointwise(post(pointwise(mid(pending(values))) + residual))
    std::exchange(pending, {}).apply(values, counts.results);
    activate(values, counts.results, step.mid);
    const auto add_kept = [&] {
      if (!step.moves.adds_kept) return;
      for_each_value(counts.results, [&](int i) { values[i] += kept[i]; });
    };
    if constexpr (HasPointwise) {
      // One loop for both runs, as the activations are most of the kernel's code.
#pragma unroll 1
      for (int i = own.mid;; ++i) {
        if (i == own.post) {
          add_kept();
          activate(values, counts.results, step.post);
        }
        if (i == own.end) break;
        pointwise.on_results(i, values, counts.results);
      }
    } else {
      add_kept();
      if (is_identity(step.post) && step.store == no_transfer) continue;
      activate(values, counts.results, step.post);
    }
    if (step.store != no_transfer) mover(step.store).store(values);
  }
}

}  // namespace atrous::cuda::chains
