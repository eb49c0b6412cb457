// Lists the weight gradient's plans for a shape.
#pragma once

#include "plan/weight_gradient_plan.hpp"

namespace atrous::plan {

// These only keep the list short. The cost model ranks what is left.
inline constexpr int short_halo_rows = 32;
inline constexpr int long_span_rows = 256;  // Beyond it, the taps hardly share a window.
inline constexpr int least_prestaged_channel_pairs = 1 << 15;
inline constexpr int most_spare_columns = 31;
constexpr int least_prestaged_tile(bool wgmma) { return wgmma ? 192 : 128; }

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
    const bool short_halo = std::int64_t{taps - 1} * shape.dilation <= short_halo_rows;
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
  const bool may_prestage =
      shape.products == 1 && shape.batch > 0 &&
      pairs * (span > long_span_rows ? shape.taps : 1) >= least_prestaged_channel_pairs &&
      span <= shape.out_length;
  const auto visit_tiles = [&](const auto& tiles) {
    for (const WarpTile tile : tiles) {
      if (tile.columns > tiles[0].columns && tile.columns > shape.out_channels + most_spare_columns)
        continue;
      visit_patches(shape, machine, tile, false, visit);
      const bool is_large = tile.columns * tile.fragments >= least_prestaged_tile(machine.wgmma);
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

}  // namespace atrous::plan
