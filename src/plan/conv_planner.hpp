// Lists the convolution's plans for a shape, and picks one by a cost model.
#pragma once

#include <limits>

#include "atrous/context.hpp"
#include "plan/conv_plan.hpp"

namespace atrous::plan {

// The estimates are in clock cycles, and good for ranking plans. The constants are fitted to an
// H100.

constexpr float tile_bytes(const ConvShape& shape, const ConvPlan& plan) {
  return real(plan.tile_length) * real(plan.tile_channels) * real(shape.element_bytes);
}

/// What a consumer spends on finishing one tile.
constexpr float finishing_cycles(const ConvShape& shape, const ConvPlan& plan) {
  const bool loads_addend = shape.addend != Addend::none && !plan.stashes;
  return real(plan.slices) * real(270 + (shape.is_ragged() ? 160 : 0) +
                                  (shape.is_gradient ? 1200 : 0) + (loads_addend ? 250 : 0));
}

/// What it spends on starting a tile's sums, and on moving them to its buffer.
constexpr float handover_cycles(const ConvShape& shape, const ConvPlan& plan) {
  const float per_column = 7.8F + (plan.compact ? 5.1F : 0) + (plan.folded ? 2.5F : 0) +
                           (shape.is_gradient && shape.is_ragged() ? 6.4F : 0);
  return 76 + per_column * real(plan.columns);
}

constexpr float tile_cycles(const ConvShape& shape, const Machine& machine, const ConvPlan& plan) {
  const float rows = real(plan.window_rows) * (plan.compact ? 1.6F : 1);
  const float columns = real(plan.columns);
  const float steps = real(plan.steps) / real(plan.step_groups);
  const float stages = real(plan.depth_steps) * real(shape.products) * real(plan.step_groups);
  const float finishing = finishing_cycles(shape, plan);

  // A stage is bound by the tensor cores, shared memory's bandwidth, or the time to refill a slot.
  const float multiply = steps * (machine.wgmma ? columns : 3 * columns);
  const float operands =
      machine.wgmma ? columns / 2 + 32 * real(ceil_div(plan.columns, 192)) : 2 * columns;
  const float shared =
      steps * (operands + (plan.resident ? 0 : real(plan.step_weight_bytes) / 128)) + 1.1F * rows;
  const float refill = 2600 + 1.8F * rows;
  const float stage = std::max({multiply, shared, refill / real(producer_teams(plan.slots)),
                                (refill + multiply) / real(plan.slots)});
  const float block = stages * stage + tile_bytes(shape, plan) * (plan.stashes ? 0.05F : 0.038F) +
                      (plan.buffer_pieces < plan.pieces ? 0.36F * finishing : 0);

  // A consumer waits for its own matrix instructions, and does all else one thing at a time.
  const float consumer = stages * (machine.wgmma ? multiply / 2 : multiply) +
                         280 * real(plan.turns) + finishing + handover_cycles(shape, plan);
  return overlapped(block, consumer, 0.086F);
}

constexpr float memory_cycles(const ConvShape& shape, const Machine& machine,
                              const ConvPlan& plan) {
  // The more a block moves before it reads its input again, the less of it is left in the L2 cache.
  const float held = plan.stashes ? 0 : plan.buffer_pieces < plan.pieces ? 0.3F : 0.5F;
  const int row_bytes = depth_channels(plan.operand_bytes) * shape.element_bytes;
  const float lag =
      real(plan.slots) * real(plan.window_rows) * real(row_bytes) + held * tile_bytes(shape, plan);
  float outputs = shape.is_gradient ? 2 : 1;
  if (shape.addend == Addend::other) outputs += 1;
  if (shape.addend == Addend::input) outputs += std::clamp((lag - 64e3F) / 130e3F, 0.F, 1.F);
  const float channels = real(shape.in_channels) + outputs * real(shape.out_channels);
  return channels * real(shape.batch * shape.out_length * shape.element_bytes) /
         real(machine.multiprocessors) / 11;
}

constexpr float conv_cycles(const ConvShape& shape, const Machine& machine, const ConvPlan& plan) {
  const std::int64_t short_tiles = plan.ends_short ? shape.batch * plan.channel_tiles : 0;
  const float waves = 0.77F * real(ceil_div(plan.tiles, machine.multiprocessors)) +
                      0.23F * real(ceil_div(plan.tiles - short_tiles, machine.multiprocessors));
  const float packing =
      plan.resident ? 0.11F * real(packed_chunks(shape, plan) * chunk_bytes / shape.element_bytes)
                    : 0;
  const float compute =
      packing + waves * tile_cycles(shape, machine, plan) + finishing_cycles(shape, plan);
  const float launches = plan.resident ? 5200.F : plan.compact ? 11600.F : 8300.F;
  return launches + overlapped(compute, memory_cycles(shape, machine, plan), 0.12F);
}

/// Smaller stages repeat the halo but give more slots, so this stops once there are enough.
template <class Visit>
constexpr void visit_step_groups(const ConvShape& shape, const Machine& machine, ConvChoice choice,
                                 Visit& visit) {
  const int steps = conv_steps(shape, choice.folded);
  for (int& groups = choice.step_groups;; groups = std::min(steps, groups + 1 + groups / 4)) {
    const ConvPlan plan = make_conv_plan(shape, machine, choice);
    const bool can_buffer =
        plan.buffer_pieces > 0 && (!plan.stashes || plan.turns >= 2 * plan.pieces);
    if (plan.slots >= 2 && can_buffer) visit(plan);
    if (plan.slots >= 3 || groups == steps) return;
  }
}

template <class Visit>
constexpr void visit_layouts(const ConvShape& shape, const Machine& machine, ConvChoice choice,
                             int rows, Visit& visit) {
  const std::int64_t weight_bytes = std::int64_t{rows} * shape.in_channels * shape.element_bytes *
                                    shape.products * conv_steps(shape, choice.folded);
  const bool may_reside =
      !choice.compact && shape.out_channels <= rows && weight_bytes <= machine.shared_bytes / 3;
  const bool may_stash = machine.wgmma && shape.addend != Addend::none &&
                         (shape.element_bytes == 4 || !shape.is_ragged());
  for (const bool resident : {false, true}) {
    for (const Buffering buffering : {Buffering::whole, Buffering::half, Buffering::stashed}) {
      if (resident && !may_reside) continue;
      if (buffering == Buffering::half && shape.element_bytes != 4) continue;
      if (buffering == Buffering::stashed && !may_stash) continue;
      choice.resident = resident;
      choice.buffering = buffering;
      visit_step_groups(shape, machine, choice, visit);
    }
  }
}

/// Calls `visit` with each plan that fits and has a kernel.
template <class Visit>
constexpr void for_each_conv_plan(const ConvShape& shape, const Machine& machine, Visit visit) {
  const int widest = (machine.wgmma ? 256 : 64) / (shape.products == 1 ? 1 : 2);
  const int narrowest = machine.wgmma && shape.products == 1 ? 64 : widest;
  const int worker_rows = machine.wgmma ? 64 : 32;
  const bool folded = machine.wgmma && shape.products == 1 && shape.out_channels <= 32 &&
                      shape.taps > 1 && shape.dilation <= max_folded_dilation;
  const bool may_compact =
      machine.wgmma && shape.element_bytes == 4 && shape.products == 1 && shape.has_known_range;
  for (int columns = widest; columns >= narrowest; columns -= 64) {
    for (int rows = worker_rows; rows <= max_tile_rows; rows *= 2) {
      if (rows > worker_rows && shape.out_channels <= rows / 2) break;
      ConvChoice choice{columns, rows / worker_rows, folded};
      visit_layouts(shape, machine, choice, rows, visit);
      choice.compact = true;
      if (may_compact && columns >= min_compact_columns)
        visit_layouts(shape, machine, choice, rows, visit);
    }
  }
}

inline ConvPlan plan_conv(const ConvShape& shape, const Machine& machine) {
  const auto best =
      cheapest<ConvPlan>([&](auto visit) { for_each_conv_plan(shape, machine, visit); },
                         [&](const ConvPlan& plan) { return conv_cycles(shape, machine, plan); });
  if (best.slots < 2) throw Error("the shared memory limit is too low for the convolution");
  constexpr int most = std::numeric_limits<int>::max() / 4;
  if (best.tiles * best.column_workers > most) throw Error("the tensor is too large");
  if (packed_chunks(shape, best) > most / 2) throw Error("the weight is too large");
  return best;
}

}  // namespace atrous::plan
