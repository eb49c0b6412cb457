// Tiling of the weight-gradient kernel.
//
// The reduction runs over positions. A fragment is 16 input channels of one tap, and each consumer
// warp multiplies a few fragments by `columns` channels of dy. A block owns one patch of the
// weights and every `splits`-th stretch of positions; a second kernel adds the splits in order.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "atrous/context.hpp"
#include "plan/layout.hpp"
#include "plan/machine.hpp"

namespace atrous::plan {

inline constexpr int fragment_channels = 16;
inline constexpr int max_gradient_slots = 4;

struct WarpTile {
  int columns;
  int fragments;
};

/// The tiles that have kernels. Split operands need a second set of accumulators.
template <bool Wgmma, bool Split>
constexpr auto gradient_tiles() {
  if constexpr (Split) {
    return std::to_array<WarpTile>({{Wgmma ? 64 : 32, 2}});
  } else if constexpr (Wgmma) {
    return std::to_array<WarpTile>(
        {{32, 1}, {32, 3}, {32, 6}, {64, 2}, {64, 3}, {96, 2}, {128, 2}});
  } else {
    return std::to_array<WarpTile>({{32, 3}, {64, 2}});
  }
}

struct WeightGradientChoice {
  WarpTile tile;
  int patch_taps;
  int patch_groups;  ///< Of `fragment_channels` input channels.
  int stage_length;  ///< Positions: a multiple of 8 chunks.
  bool prestaged;
};

/// Operands that were staged into global memory come in parts of this many chunks.
inline constexpr int prestaged_part_chunks = 256;

struct PrestagedShape {
  int planes;
  int bands;
  std::int64_t plane_chunks;
  std::int64_t band_chunks;

  [[nodiscard]] constexpr std::int64_t sample_chunks() const {
    return planes * plane_chunks + bands * band_chunks;
  }
};

struct WeightGradientPlan {
  WarpTile tile;
  int patch_taps;
  int patch_groups;
  int tap_patches;
  int group_patches;
  int column_patches;
  std::int64_t patches;

  int stage_length;
  std::int64_t length_stages;
  int splits;

  /// Prestaging takes the batch in rounds, to keep its workspace small. Each has its own splits.
  bool prestaged;
  int rounds;
  std::int64_t round_batch;

  int window_rows;
  int planes;
  int plane_bytes;
  int band_bytes;
  int slot_bytes;
  int slots;  ///< Below 2 if the choice does not fit.
  int shared_bytes;

  /// A split's partial result is [tap * in_channels + channel, then the bias][padded columns].
  int padded_columns;
  std::int64_t partial_floats;
};

constexpr WeightGradientPlan make_weight_gradient_plan(const ConvShape& shape,
                                                       const Machine& machine,
                                                       const WeightGradientChoice& choice) {
  WeightGradientPlan plan{};
  const int groups = ceil_div(shape.in_channels, fragment_channels);
  plan.tile = choice.tile;
  plan.tap_patches = ceil_div(shape.taps, choice.patch_taps);
  plan.patch_taps = ceil_div(shape.taps, plan.tap_patches);
  plan.group_patches = ceil_div(groups, choice.patch_groups);
  plan.patch_groups = ceil_div(groups, plan.group_patches);
  plan.column_patches = ceil_div(shape.out_channels, choice.tile.columns);
  plan.patches = std::int64_t{plan.tap_patches} * plan.group_patches * plan.column_patches;

  plan.stage_length = choice.stage_length;
  plan.length_stages = ceil_div(shape.out_length, choice.stage_length);
  plan.prestaged = choice.prestaged;
  plan.round_batch = choice.prestaged ? ceil_div(shape.batch, 4) : shape.batch;
  plan.rounds = choice.prestaged ? static_cast<int>(ceil_div(shape.batch, plan.round_batch)) : 1;
  plan.splits = static_cast<int>(std::max<std::int64_t>(
      1, std::min(machine.multiprocessors / plan.patches, plan.round_batch * plan.length_stages)));
  plan.padded_columns = plan.column_patches * choice.tile.columns;
  plan.partial_floats = (std::int64_t{shape.taps} * shape.in_channels + 1) * plan.padded_columns;

  const std::int64_t halo = std::int64_t{plan.patch_taps - 1} * shape.dilation;
  if (halo > machine.shared_bytes / chunk_bytes) return plan;
  plan.window_rows = choice.stage_length + static_cast<int>(halo);
  plan.planes = plan.patch_groups * fragment_channels * shape.element_bytes / chunk_bytes;
  plan.plane_bytes = plane_bytes(shape.element_bytes, plan.window_rows);
  plan.band_bytes = raw_bytes(band_channels, shape.element_bytes, choice.stage_length);
  if (choice.prestaged) {
    plan.plane_bytes = plane_lead_bytes + round_up(plan.window_rows * chunk_bytes, line_bytes);
    plan.band_bytes = band_channels * choice.stage_length * shape.element_bytes;
  }
  plan.slot_bytes =
      plan.planes * plan.plane_bytes + choice.tile.columns / band_channels * plan.band_bytes;
  plan.slots =
      std::min(max_gradient_slots, (machine.shared_bytes - barrier_bytes) / plan.slot_bytes);
  plan.shared_bytes = barrier_bytes + plan.slots * plan.slot_bytes;
  return plan;
}

constexpr PrestagedShape prestaged_shape(const ConvShape& shape, const WeightGradientPlan& plan) {
  const std::int64_t length = plan.length_stages * plan.stage_length;
  const std::int64_t halo = std::int64_t{plan.tap_patches * plan.patch_taps - 1} * shape.dilation;
  return {
      plan.group_patches * plan.planes, plan.padded_columns / band_channels,
      round_up(length + halo, prestaged_part_chunks),
      round_up(length * shape.element_bytes * band_channels / chunk_bytes, prestaged_part_chunks)};
}

/// An estimate in clock cycles, good for ranking plans. The constants are fitted to an H100.
constexpr float weight_gradient_cycles(const ConvShape& shape, const Machine& machine,
                                       const WeightGradientPlan& plan) {
  const int depth_steps = plan.stage_length * shape.element_bytes / depth_bytes;
  const float instructions = real(depth_steps) * real(plan.tile.fragments);
  const float columns = real(plan.tile.columns);
  const float slot_bytes = real(plan.slot_bytes);

  // A stage is bound by the tensor cores, shared memory's bandwidth, or its producers.
  const float multiply = instructions * (machine.wgmma ? columns : 3 * columns) + 150;
  const float shared =
      instructions * (columns / 2 + 32) + slot_bytes * (plan.prestaged ? 1.F : 3.F) / 128;
  const int items = ceil_div(plan.planes + plan.tile.columns / band_channels, producer_warps);
  const float staging =
      real(items) * (750 + real(std::max(plan.plane_bytes, plan.band_bytes)) / 6) +
      (plan.slots == 2 ? 1200.F : 0.F);
  const float produce = plan.prestaged ? slot_bytes / 32 : std::max(staging, slot_bytes / 28);
  // mma.sync takes issue slots and shared-memory loads from the producers.
  const float stage =
      std::max({machine.wgmma ? multiply : multiply + 0.75F * produce, shared, produce});

  const float stages =
      real(ceil_div(plan.round_batch * plan.length_stages, plan.splits) * shape.products);
  const float results = 60 * columns * real(plan.tile.fragments);
  const float waves = real(ceil_div(plan.patches, machine.multiprocessors));
  float round = waves * (produce + stages * stage + results);
  if (plan.prestaged) {
    const float chunks = real(plan.round_batch * prestaged_shape(shape, plan).sample_chunks());
    round += 12000 + 3.3F * chunks / real(machine.multiprocessors);
  }
  return real(plan.rounds) * round;
}

/// Visits the longest stages that fit, down to the first with room for more than two slots.
template <class Visit>
constexpr bool visit_stage_lengths(const ConvShape& shape, const Machine& machine,
                                   WeightGradientChoice choice, Visit& visit) {
  bool fits = false;
  for (const int lines : {16, 12, 8, 6, 4, 3, 2, 1}) {
    choice.stage_length = lines * line_bytes / shape.element_bytes;
    if (lines > 1 && choice.stage_length >= 2 * shape.out_length) continue;
    const int rows = choice.patch_groups * fragment_channels + choice.tile.columns;
    if (2 * rows * lines * line_bytes > machine.shared_bytes) continue;
    const WeightGradientPlan plan = make_weight_gradient_plan(shape, machine, choice);
    if (plan.slots < 2) continue;
    visit(plan);
    fits = true;
    if (plan.slots > 2) break;
  }
  return fits;
}

template <class Visit>
constexpr void visit_patches(const ConvShape& shape, const Machine& machine, WarpTile tile,
                             bool prestaged, Visit& visit) {
  const int groups = ceil_div(shape.in_channels, fragment_channels);
  const int room = tile.fragments * consumer_warps;
  for (int taps = std::min(shape.taps, room);; taps = ceil_div(taps, 2)) {
    WeightGradientChoice choice{tile, taps, std::min(groups, room / taps), 0, prestaged};
    while (!visit_stage_lengths(shape, machine, choice, visit) && choice.patch_groups > 1) {
      choice.patch_groups /= 2;
    }
    // Fewer taps pay only by fitting more channels, or by shortening a long halo.
    const bool short_halo = std::int64_t{taps - 1} * shape.dilation <= 32;
    if (taps == 1 || (short_halo && (choice.patch_groups == groups || taps <= 3))) return;
  }
}

/// Calls `visit` with each promising plan that fits and has a kernel.
template <class Visit>
constexpr void for_each_weight_gradient_plan(const ConvShape& shape, const Machine& machine,
                                             Visit visit) {
  // Prestaging pays only if operands are staged often, and its padding must stay modest.
  const std::int64_t span = std::int64_t{shape.taps - 1} * shape.dilation;
  const std::int64_t pairs = std::int64_t{shape.in_channels} * shape.out_channels;
  const bool may_prestage = shape.products == 1 && shape.batch > 0 &&
                            pairs * (span > 256 ? shape.taps : 1) >= 1 << 15 &&
                            span <= shape.out_length;
  const auto visit_tiles = [&](const auto& tiles) {
    for (const WarpTile tile : tiles) {
      if (tile.columns > tiles[0].columns && tile.columns >= shape.out_channels + 32) continue;
      visit_patches(shape, machine, tile, false, visit);
      const bool is_large = tile.columns * tile.fragments >= (machine.wgmma ? 192 : 128);
      if (may_prestage && is_large) visit_patches(shape, machine, tile, true, visit);
    }
  };
  if (shape.products > 1) {
    visit_tiles(machine.wgmma ? gradient_tiles<true, true>() : gradient_tiles<false, true>());
  } else if (machine.wgmma) {
    visit_tiles(gradient_tiles<true, false>());
  } else {
    visit_tiles(gradient_tiles<false, false>());
  }
}

inline WeightGradientPlan plan_weight_gradient(const ConvShape& shape, const Machine& machine) {
  WeightGradientPlan best{};
  float fewest = std::numeric_limits<float>::infinity();
  for_each_weight_gradient_plan(shape, machine, [&](const WeightGradientPlan& plan) {
    const float cycles = weight_gradient_cycles(shape, machine, plan);
    if (cycles < fewest) {
      fewest = cycles;
      best = plan;
    }
  });
  if (best.slots < 2) throw Error("the shared memory limit is too low for the weight gradient");
  constexpr int most = std::numeric_limits<int>::max() / 4;
  if (shape.batch * best.length_stages > most || best.patches > most) {
    throw Error("the tensor is too large");
  }
  return best;
}

}  // namespace atrous::plan
