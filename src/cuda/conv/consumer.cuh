// The convolution kernel's consumers: they multiply a tile's stages, and between turns finish the
// previous tile's results.
#pragma once

#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/multiplier.cuh"
#include "cuda/conv/unfold.cuh"
#include "cuda/core/sums.cuh"

namespace atrous::cuda {

/// What is added to each of a lane's rows of sums, and with compact operands, what one of their
/// units is worth.
template <int Groups, bool IsCompact>
struct RowTerms {
  float biases[Groups]{};
  float units[Groups]{};

  /// `warp` counts down the rows of all channel tiles.
  __device__ void load(const ConvWork& work, Array bias, plan::RowChannels channels, int warp) {
    LoadedValue loaded[Groups];
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      const int row = 8 * group + lane_index() / 4;
      loaded[group] = {bias, min(channels.at(row), work.shape.out_channels - 1), 0};
      if constexpr (IsCompact) units[group] = work.output_units[warp * 8 * Groups + row];
    }
#pragma unroll
    for (int group = 0; group < Groups; ++group) biases[group] = loaded[group].get();
  }

  template <class Sums>
  __device__ void start(Sums& sums) const {
    if constexpr (!IsCompact)
      change_rows<Groups>(sums, [&](float, int group) { return biases[group]; });
  }
  template <class Sums>
  __device__ void end(Sums& sums) const {
    if constexpr (IsCompact)
      change_rows<Groups>(
          sums, [&](float sum, int group) { return fmaf(sum, units[group], biases[group]); });
  }
};

/// Returns whether the values fit the `Operand` type.
template <class Arch, class T, class Operand, class Form, Route Way, class Finisher>
__device__ __forceinline__ bool consume_conv_stages(const ConvParams<Finisher>& params,
                                                    const ConvWork& work, Ring ring) {
  using Engine = typename Arch::template ConvEngine<Operand, Form::columns,
                                                    transposes_weights<Arch, T, Finisher>>;
  using Sums = float[Engine::fragments][Form::columns / 2];
  constexpr bool is_compact = !std::is_same_v<T, Operand>;
  constexpr int groups = Form::folded ? 1 : 2 * Engine::fragments;
  const plan::ConvPlan& plan = work.plan;
  const Worker<Engine> worker(plan);
  StageMultiplier<Arch, Engine> multiplier(work, ring, worker);
  Epilogue<Arch, T, groups, Form::columns, Way, Finisher> epilogue(
      params, work, ring.end() + worker.warp * plan.buffer_bytes);

  const auto first_warp_of = [&](const Tile& tile) {
    return (tile.channel_tile * plan.row_workers + worker.row) * Engine::warps;
  };

  RowTerms<groups, is_compact> terms;
  bool loads_terms = true;
  bool fits = true;
  const int end_tile = work.end_tile();
  for (int index = work.first_tile(); index < end_tile; index += work.tile_stride) {
    if constexpr (!Finisher::is_gradient) {
      if (loads_terms) {
        const int own_warp = first_warp_of(work.tile_at(index)) + worker.warp % Engine::warps;
        terms.load(work, params.finisher.bias, work.channels_of_warp(own_warp), own_warp);
      }
      // Only Hopper has the registers to keep them.
      loads_terms = !Arch::is_hopper || work.changes_channels;
    }

    // No branch, so that ptxas fills this arithmetic's latencies with starting the sums.
    const Tile tile = work.tile_at(index);
    const int stretch = tile.length_tile * plan.column_workers + worker.column;
    const int first_warp = first_warp_of(tile);
    const bool has_work = (stretch < work.stretches_per_sample) &
                          (first_warp * plan.warp_channels < work.shape.out_channels);
    const Patch patch =
        work.patch_at(tile.sample, work.channels_of_warp(first_warp + worker.warp % Engine::warps),
                      stretch, has_work);
    Sums sums{};
    Sums totals{};
    auto& results = Form::split ? totals : sums;
    terms.start(results);
    Engine::await_all(sums);  // Nothing runs, but without it ptxas copies folded sums.

    multiplier.begin_tile();
    epilogue.accompany(
        patch,
        [&] {
          if constexpr (Form::split) zero(sums);
          multiplier.template start<Form::folded>(sums, patch.reach);
        },
        [&] {
          multiplier.end(sums);
          if constexpr (Form::split) add(sums, totals);
        });
    Engine::await_all(sums);  // Likewise.

    if constexpr (is_compact) fits &= had_finite_operands(results);
    if constexpr (Form::folded) unfold(results[0], work.shape.dilation);
    terms.end(results);
    epilogue.take(results);
  }
  epilogue.end();
  return fits;
}

}  // namespace atrous::cuda
