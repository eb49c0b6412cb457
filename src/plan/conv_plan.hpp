// Tiling of the convolution kernel.
//
// A block's consumers are workers (2 warpgroups, or 8 warps), arranged in `row_workers` rows of
// output channels by `column_workers` columns of positions. A tile's reduction is a series of
// stages: 32 bytes of input channels by a group of steps. A step is one tap, or two when folded.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "atrous/context.hpp"
#include "plan/layout.hpp"
#include "plan/machine.hpp"

namespace atrous::plan {

inline constexpr int max_tile_rows = 128;

struct ConvChoice {
  int columns = 0;  ///< Accumulator columns of a worker.
  int row_workers = 1;
  /// 32 output channels fill 64 rows twice, for two neighbouring taps. The halves are added one
  /// dilation apart, which costs that many columns.
  bool folded = false;
  int step_groups = 1;
};

struct ConvPlan {
  int columns;
  int row_workers;
  int column_workers;
  bool folded;

  int tile_rows;      ///< Rows of weights.
  int tile_channels;  ///< Output channels.
  int worker_length;  ///< Positions that a worker finishes.
  int tile_length;
  int channel_tiles;
  std::int64_t length_tiles;
  std::int64_t tiles;

  int depth_steps;
  int steps;
  int steps_per_stage;
  int step_groups;
  int window_rows;

  int plane_bytes;
  int step_weight_bytes;
  int slot_bytes;
  int slots;  ///< Below 2 if the choice does not fit.
  int buffer_bytes;
  int shared_bytes;
};

/// The first tap that a step reads. The first two steps of an odd folded kernel overlap, and share
/// tap 1's weight: a zero weight instead would spread NaN.
constexpr int first_tap(int step, int taps, bool folded) {
  return folded && step > 0 ? 2 * step - taps % 2 : step;
}

constexpr int conv_steps(const ConvShape& shape, bool folded) {
  return folded ? ceil_div(shape.taps, 2) : shape.taps;
}

constexpr ConvPlan make_conv_plan(const ConvShape& shape, const Machine& machine,
                                  const ConvChoice& choice) {
  ConvPlan plan{};
  plan.columns = choice.columns;
  plan.row_workers = choice.row_workers;
  plan.column_workers = (machine.wgmma ? 2 : consumer_warps) / choice.row_workers;
  plan.folded = choice.folded;

  plan.tile_rows = choice.row_workers * (machine.wgmma ? 64 : 32);
  plan.tile_channels = choice.folded ? plan.tile_rows / 2 : plan.tile_rows;
  plan.worker_length = choice.columns - (choice.folded ? round_up(shape.dilation, 8) : 0);
  plan.tile_length = plan.column_workers * plan.worker_length;
  plan.channel_tiles = ceil_div(shape.out_channels, plan.tile_channels);
  plan.length_tiles = ceil_div(shape.out_length, plan.tile_length);
  plan.tiles = shape.batch * plan.length_tiles * plan.channel_tiles;

  plan.depth_steps = ceil_div(shape.in_channels * shape.element_bytes, depth_bytes);
  plan.steps = conv_steps(shape, choice.folded);
  plan.steps_per_stage = ceil_div(plan.steps, choice.step_groups);
  plan.step_groups = ceil_div(plan.steps, plan.steps_per_stage);
  const int halo_taps = plan.step_groups == 1
                            ? first_tap(plan.steps - 1, shape.taps, choice.folded)
                            : (plan.steps_per_stage - 1) * (choice.folded ? 2 : 1);
  const std::int64_t halo = std::int64_t{halo_taps} * shape.dilation;
  if (halo > machine.shared_bytes || plan.steps_per_stage > machine.shared_bytes) return plan;
  plan.window_rows = plan.tile_length - plan.worker_length + plan.columns + static_cast<int>(halo);

  plan.plane_bytes = plane_bytes(shape.element_bytes, plan.window_rows);
  plan.step_weight_bytes = plan.tile_rows * depth_bytes;
  plan.slot_bytes = 2 * plan.plane_bytes + plan.steps_per_stage * plan.step_weight_bytes;
  plan.buffer_bytes = 8 * piece_pitch(shape.element_bytes, choice.columns);
  const int fixed_bytes = barrier_bytes + consumer_warps * plan.buffer_bytes;
  plan.slots = std::min(max_slots, (machine.shared_bytes - fixed_bytes) / plan.slot_bytes);
  plan.shared_bytes = fixed_bytes + plan.slots * plan.slot_bytes;
  return plan;
}

constexpr ConvPlan with_slots(ConvPlan plan, int slots) {
  plan.shared_bytes += (slots - plan.slots) * plan.slot_bytes;
  plan.slots = slots;
  return plan;
}

/// How many pieces the epilogue cuts a channel's row of one sample into.
constexpr std::int64_t pieces_per_row(const ConvShape& shape, const ConvPlan& plan) {
  return ceil_div(shape.out_length, plan.worker_length) * plan.columns * shape.element_bytes /
         piece_bytes(shape.element_bytes, plan.columns);
}

/// A stage is filled by a team of producer warps. There are never more teams than slots: one that
/// ran two rounds ahead would misread the barrier's parity.
constexpr int team_size(int slots) { return slots == producer_warps ? 1 : 2; }
constexpr int producer_teams(int slots) {
  return std::min(slots, producer_warps / team_size(slots));
}

/// An estimate in clock cycles, good for ranking plans. The constants are fitted to an H100.
constexpr float conv_cycles(const ConvShape& shape, const Machine& machine, const ConvPlan& plan) {
  const float rows = real(plan.window_rows);
  const float columns = real(plan.columns);
  const float steps = real(plan.steps) / real(plan.step_groups);
  const float tile_bytes =
      real(plan.tile_length) * real(plan.tile_channels) * real(shape.element_bytes);

  // A stage is bound by the tensor cores, shared memory's bandwidth, or the time to refill a slot.
  const float multiply = steps * (machine.wgmma ? columns : 3 * columns);
  const float shared =
      steps * (0.75F * columns + real(plan.step_weight_bytes) / 128) + 0.86F * rows;
  const float refill = 3000 + 4.6F * rows / real(team_size(plan.slots));
  const float stage =
      std::max({std::max(multiply, shared) + 150, refill / real(producer_teams(plan.slots)),
                (refill + multiply) / real(plan.slots)});
  const float stages = real(plan.depth_steps) * real(shape.products) * real(plan.step_groups);
  const float epilogue =
      1500 + tile_bytes * (shape.is_gradient ? 0.11F : 0.023F) + (plan.folded ? 1.8F * columns : 0);
  const float compute =
      real(ceil_div(plan.tiles, machine.multiprocessors)) * (stages * stage + epilogue);

  // The more a block has in flight, the likelier that the epilogue's reads have left the L2 cache.
  const float in_flight = real(plan.slots) * rows * depth_bytes + 0.76F * tile_bytes;
  const float channels = real(shape.in_channels + (shape.is_gradient ? 2 : 1) * shape.out_channels);
  const float bytes = channels * real(shape.batch * shape.out_length * shape.element_bytes);
  const float memory = bytes / real(machine.multiprocessors) / 9.5F * (1 + in_flight / 2.2e6F);
  return refill + std::max(compute, memory) + 0.12F * std::min(compute, memory);
}

/// Calls `visit` with each plan that fits and has a kernel.
template <class Visit>
constexpr void for_each_conv_plan(const ConvShape& shape, const Machine& machine, Visit visit) {
  const int widest = (machine.wgmma ? 256 : 64) / (shape.products == 1 ? 1 : 2);
  const int narrowest = machine.wgmma && shape.products == 1 ? 64 : widest;
  const int worker_rows = machine.wgmma ? 64 : 32;
  const bool folded = machine.wgmma && shape.products == 1 && shape.out_channels <= 32 &&
                      shape.taps > 1 && shape.dilation <= max_folded_dilation;
  const int steps = conv_steps(shape, folded);
  constexpr int enough_slots = producer_warps / 2;
  for (int columns = widest; columns >= narrowest; columns /= 2) {
    for (int row_workers = 1; row_workers * worker_rows <= max_tile_rows; row_workers *= 2) {
      if (row_workers > 1 && shape.out_channels <= row_workers * worker_rows / 2) break;
      // Smaller stages repeat the halo but give more slots, so stop once there are enough.
      for (int groups = 1;; groups = std::min(steps, groups + 1 + groups / 4)) {
        const ConvPlan plan =
            make_conv_plan(shape, machine, {columns, row_workers, folded, groups});
        if (plan.slots >= 2) visit(plan);
        if (plan.slots > enough_slots) visit(with_slots(plan, enough_slots));
        if (plan.slots > enough_slots || groups == steps) break;
      }
    }
  }
}

/// Packed weights are [channel tile][depth step][product][step][plane][row] chunks.
constexpr std::int64_t packed_chunks(const ConvShape& shape, const ConvPlan& plan) {
  return std::int64_t{plan.channel_tiles} * plan.depth_steps * shape.products * plan.steps * 2 *
         plan.tile_rows;
}

/// Holds for every plan, so that sizing a workspace needs no planning.
constexpr std::int64_t max_packed_chunks(const ConvShape& shape) {
  return std::int64_t{round_up(shape.out_channels, max_tile_rows)} * shape.products * shape.taps *
         2 * ceil_div(shape.in_channels * shape.element_bytes, depth_bytes);
}

inline ConvPlan plan_conv(const ConvShape& shape, const Machine& machine) {
  ConvPlan best{};
  float fewest = std::numeric_limits<float>::infinity();
  for_each_conv_plan(shape, machine, [&](const ConvPlan& plan) {
    const float cycles = conv_cycles(shape, machine, plan);
    if (cycles < fewest) {
      fewest = cycles;
      best = plan;
    }
  });
  if (best.slots < 2) throw Error("the shared memory limit is too low for the convolution");
  constexpr int most = std::numeric_limits<int>::max() / 4;
  if (best.tiles * best.column_workers > most) throw Error("the tensor is too large");
  if (packed_chunks(shape, best) > most) throw Error("the weight is too large");
  return best;
}

}  // namespace atrous::plan
