// Lists the convolution's plans for a shape.
#pragma once

#include "plan/conv_plan.hpp"

namespace atrous::plan {

constexpr bool can_slide(const ConvShape& shape, const ConvPlan& plan) {
  // A part of a plane writes up to 7 rows before its start, which must not be padding.
  const bool pads_first_part = shape.pad_left + 16 <= end_of_part(plan, 0);
  return plan.slots == plan.depth_steps && plan.slots <= max_slots && plan.step_groups == 1 &&
         plan.channel_tiles == 1 && plan.tile_length >= slide_rows &&
         plan.kept_rows >= slide_rows && pads_first_part;
}

constexpr bool can_run(const ConvShape& shape, const Machine& machine, const ConvPlan& plan) {
  return plan.slots >= 2 && plan.buffer_pieces > 0 &&
         (!plan.stashes || plan.turns >= 2 * plan.pieces) &&
         (!plan.slides || can_slide(shape, plan)) &&
         (!plan.compact || native_plan(shape, machine, plan).slots >= 2);
}

/// Sliding, and then ever smaller stages. These repeat the halo but give more slots, so this stops
/// once there are enough.
template <class Visit>
constexpr void visit_stages(const ConvShape& shape, const Machine& machine, ConvChoice choice,
                            Visit& visit) {
  const auto offer = [&] {
    const ConvPlan plan = make_conv_plan(shape, machine, choice);
    if (can_run(shape, machine, plan)) visit(plan);
    return plan.slots;
  };
  choice.in_runs = choice.slides = true;
  if (choice.compact && std::int64_t{shape.taps - 1} * shape.dilation >= slide_rows) offer();
  choice.in_runs = choice.slides = false;
  const int steps = conv_steps(shape, choice.folded);
  for (int& groups = choice.step_groups; offer() < 3 && groups < steps;)
    groups = std::min(steps, groups + 1 + groups / 4);
  // Unless taps lie further apart than a worker's columns: a stage for each may then stage fewer
  // rows.
  if (choice.step_groups < steps && shape.dilation > choice.columns) {
    choice.step_groups = steps;
    offer();
  }
}

template <class Visit>
constexpr void visit_layouts(const ConvShape& shape, const Machine& machine, ConvChoice choice,
                             int rows, Visit& visit) {
  const std::int64_t weight_bytes = std::int64_t{rows} * shape.in_channels *
                                    operand_bytes_of(shape, choice) * shape.products *
                                    conv_steps(shape, choice.folded);
  // Compact plans need the room for raw input.
  const bool is_small = weight_bytes <= machine.shared_bytes / 3;
  const bool may_reside =
      shape.out_channels <= rows &&
      (is_small || (!choice.compact && weight_bytes <= machine.shared_bytes * 2 / 3));
  // All blocks read the raw weights at once, so each gets only about 25 bytes a nanosecond.
  const bool may_prepare = may_reside && is_small && !choice.compact;
  const bool may_stash = machine.wgmma && shape.addend != Addend::none &&
                         (shape.element_bytes == 4 || !shape.is_ragged());
  for (const Buffering buffering : {Buffering::whole, Buffering::half, Buffering::stashed}) {
    if (buffering == Buffering::half && shape.element_bytes != 4) continue;
    if (buffering == Buffering::stashed && !may_stash) continue;
    choice.buffering = buffering;
    choice.resident = choice.self_prepared = false;
    visit_stages(shape, machine, choice, visit);
    choice.resident = true;
    if (may_reside) visit_stages(shape, machine, choice, visit);
    choice.self_prepared = true;
    if (may_prepare) visit_stages(shape, machine, choice, visit);
  }
}

/// For channel counts that would leave a quarter or more of the tallest tiles empty.
template <class Visit>
constexpr void visit_swapped(const ConvShape& shape, const Machine& machine, Visit& visit) {
  const int channel_tiles = ceil_div(shape.out_channels, swapped_channels);
  if (!has_transposed_weights(machine.wgmma, shape.element_bytes, shape.is_gradient) ||
      shape.out_channels <= 64 || channel_tiles > ceil_div(shape.out_channels, max_tile_rows))
    return;
  for (const bool overlaps : {false, true}) {
    for (const bool resident : {true, false}) {
      if ((overlaps && !shape.is_ragged()) || (resident && channel_tiles > 1)) continue;
      const ConvPlan plan = make_conv_plan(shape, machine,
                                           {.columns = swapped_positions,
                                            .resident = resident,
                                            .overlaps = overlaps,
                                            .swapped = true});
      if (plan.slots > 2) visit(plan);  // A worker holds two at once.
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
      for (const bool overlaps : {false, true}) {
        if (overlaps && !(machine.wgmma && shape.is_ragged())) break;
        ConvChoice choice{.columns = columns,
                          .row_workers = rows / worker_rows,
                          .folded = folded,
                          .overlaps = overlaps};
        visit_layouts(shape, machine, choice, rows, visit);
        choice.compact = true;
        if (may_compact && columns >= min_compact_columns)
          visit_layouts(shape, machine, choice, rows, visit);
      }
    }
  }
  visit_swapped(shape, machine, visit);
}

}  // namespace atrous::plan
