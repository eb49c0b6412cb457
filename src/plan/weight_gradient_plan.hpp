// Tiling of the weight-gradient kernel.
//
// The reduction runs over positions. A fragment is 16 input channels of one tap, and each consumer
// warp multiplies a few fragments by `columns` channels of dy. A block owns one patch of the
// weights and every `splits`-th stretch of positions; a second kernel adds the splits in order.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "plan/layout.hpp"
#include "plan/machine.hpp"

namespace atrous::plan {

inline constexpr int fragment_channels = 16;
inline constexpr int max_gradient_slots = 4;

struct WarpTile {
  int columns;
  int fragments;

  /// How many chunks of each of its two inputs a lane has registers for, in a pass that rides
  /// along.
  [[nodiscard]] constexpr int rider_chunks() const {
    return columns * fragments > 192 || fragments > 3 ? 2 : columns * fragments > 128 ? 4 : 6;
  }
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

/// Whether the kernel can carry an elementwise pass along.
constexpr bool takes_rider(bool wgmma, bool split) { return wgmma && !split; }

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
  plan.plane_bytes = plane_bytes(shape.element_bytes, shape.element_bytes, plan.window_rows);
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

}  // namespace atrous::plan
