// Lists the weight gradient's plans for a shape, and picks one by a cost model.
#pragma once

#include <limits>

#include "atrous/context.hpp"
#include "plan/weight_gradient_plan.hpp"

namespace atrous::plan {

// The estimates are in clock cycles, and good for ranking plans. The constants are fitted to an
// H100.

/// A warp carries one item of the pass through each stage, and does the rest afterwards.
constexpr float rider_cycles(const ConvShape& shape, const WeightGradientPlan& plan, float stages) {
  const int chunks = plan.tile.rider_chunks();
  const std::int64_t per_row =
      ceil_div(shape.in_length * shape.element_bytes, 32 * chunks * chunk_bytes);
  const float items = real(shape.batch * shape.in_channels * per_row) /
                      real(plan.patches * plan.splits * consumer_warps);
  return 340 * std::min(items, stages) + 690 * real(chunks) * std::max(items - stages, 0.F);
}

constexpr float weight_gradient_cycles(const ConvShape& shape, const Machine& machine,
                                       const WeightGradientPlan& plan, bool has_rider) {
  const int depth_steps = plan.stage_length * shape.element_bytes / depth_bytes;
  const float instructions = real(depth_steps) * real(plan.tile.fragments);
  const float columns = real(plan.tile.columns);
  const float slot_bytes = real(plan.slot_bytes);

  // A stage is bound by the tensor cores, shared memory's bandwidth, or its producers.
  const float multiply = instructions * (machine.wgmma ? columns : 3 * columns) + 580;
  const float shared =
      instructions * (columns / 2 + 32) + slot_bytes * (plan.prestaged ? 1.F : 3.F) / 128;
  const int items = ceil_div(plan.planes + plan.tile.columns / band_channels, producer_warps);
  const float staging =
      real(items) * (940 + real(std::max(plan.plane_bytes, plan.band_bytes)) / 6.8F);
  const float produce = plan.prestaged ? slot_bytes / 67 : std::max(staging, slot_bytes / 16);
  // mma.sync takes issue slots and shared-memory loads from the producers.
  const float stage =
      std::max(shared, overlapped(multiply, produce, machine.wgmma ? 0.25F : 0.75F));

  const float stages =
      real(ceil_div(plan.round_batch * plan.length_stages, plan.splits) * shape.products);
  const float results = 41 * columns * real(plan.tile.fragments);
  float round = produce + stages * stage + results;
  if (has_rider) round += rider_cycles(shape, plan, stages * real(plan.rounds)) / real(plan.rounds);
  round *= real(ceil_div(plan.patches, machine.multiprocessors));
  if (plan.prestaged) {
    const float chunks = real(plan.round_batch * prestaged_shape(shape, plan).sample_chunks());
    round += 31000 + 2.8F * chunks / real(machine.multiprocessors);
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

inline WeightGradientPlan plan_weight_gradient(const ConvShape& shape, const Machine& machine,
                                               bool has_rider) {
  const auto best = cheapest<WeightGradientPlan>(
      [&](auto visit) { for_each_weight_gradient_plan(shape, machine, visit); },
      [&](const WeightGradientPlan& plan) {
        return weight_gradient_cycles(shape, machine, plan, has_rider);
      });
  if (best.slots < 2) throw Error("the shared memory limit is too low for the weight gradient");
  constexpr int most = std::numeric_limits<int>::max() / 4;
  if (shape.batch * best.length_stages > most || best.patches > most) {
    throw Error("the tensor is too large");
  }
  return best;
}

}  // namespace atrous::plan
