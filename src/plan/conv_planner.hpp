// Lists the convolution's plans for a shape, and picks one by a cost model.
#pragma once

#include <array>
#include <cstddef>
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
  const int for_raggedness = !shape.is_ragged() ? 0 : plan.overlaps ? 47 : 170;
  return real(plan.slices) *
         real(170 + for_raggedness + (shape.is_gradient ? 1200 : 0) + (loads_addend ? 330 : 0));
}

/// What it spends on starting a tile's sums, and on moving them to its buffer.
constexpr float handover_cycles(const ConvPlan& plan) {
  return real(plan.columns) * (plan.folded ? 5.4F : 3.9F);
}

/// What one step of a tile takes of the tensor cores' time.
constexpr float multiplying_cycles(const Machine& machine, const ConvPlan& plan) {
  if (plan.swapped) return swapped_positions * swapped_channels / 128.F;
  return real(machine.wgmma ? plan.columns : 3 * plan.columns);
}

/// What it takes of shared memory's.
constexpr float operand_cycles(const Machine& machine, const ConvPlan& plan) {
  if (plan.swapped) return swapped_positions * (64 + swapped_channels) / 256.F;
  const float columns = real(plan.columns);
  return machine.wgmma ? columns / 2 + 32 * real(ceil_div(plan.columns, 192)) : 2 * columns;
}

constexpr float tile_cycles(const ConvShape& shape, const Machine& machine, const ConvPlan& plan) {
  const float rows = real(plan.window_rows);
  const float steps = real(plan.steps) / real(plan.step_groups);
  const float stages = real(plan.depth_steps) * real(shape.products) * real(plan.step_groups);
  const float finishing = finishing_cycles(shape, plan);

  // A stage is bound by the tensor cores, shared memory's bandwidth, or the time to refill a slot.
  const float multiply = steps * multiplying_cycles(machine, plan);
  const float operands = operand_cycles(machine, plan);
  const float shared =
      steps * (operands + (plan.resident ? 0 : real(plan.step_weight_bytes) / 128)) + rows;
  const float refill = 2600 + 1.4F * rows;
  const float stage = std::max({multiply, shared, refill / real(producer_teams(plan.slots)),
                                (refill + multiply) / real(plan.slots)});
  const float block = stages * stage + tile_bytes(shape, plan) * (plan.stashes ? 0.039F : 0.029F) +
                      (plan.buffering == Buffering::half ? 0.31F * finishing : 0);

  // A consumer waits for its own matrix instructions, and does all else one thing at a time. A
  // swapped one has the time of two tiles for that.
  if (plan.swapped)
    return overlapped(block, (stages * multiply + finishing + handover_cycles(plan)) / 2, 0.19F);
  const float consumer = stages * (machine.wgmma ? multiply / 2 : multiply) +
                         360 * real(plan.turns) + finishing + handover_cycles(plan);
  return overlapped(block, consumer, 0.19F);
}

constexpr float memory_cycles(const ConvShape& shape, const Machine& machine,
                              const ConvPlan& plan) {
  // The more a block moves before it reads its input again, the less of it is left in the L2 cache.
  const float held = plan.stashes ? 0 : plan.buffering == Buffering::half ? 0.31F : 0.51F;
  const int row_bytes = depth_channels(plan.operand_bytes) * shape.element_bytes;
  const float lag = 0.36F * real(plan.slots) * real(plan.window_rows) * real(row_bytes) +
                    held * tile_bytes(shape, plan);
  float outputs = shape.is_gradient ? 2 : 1;
  if (shape.addend == Addend::other) outputs += 1;
  if (shape.addend == Addend::input) outputs += std::clamp((lag - 38e3F) / 120e3F, 0.F, 1.F);
  const float channels = real(shape.in_channels) + outputs * real(shape.out_channels);
  return channels * real(shape.batch * shape.out_length * shape.element_bytes) /
         real(machine.multiprocessors) / 11;
}

/// What a block spends on packing the weights itself.
constexpr float packing_cycles(const ConvShape& shape, const ConvPlan& plan) {
  if (!plan.self_prepared) return 0;
  // After the statistics, each block's norms take up what transposing saves.
  const bool is_quick =
      plan.transposes_weights && shape.has_plain_weights && !shape.follows_statistics;
  return (is_quick ? 0.17F : 0.26F) *
         real(packed_chunks(shape, plan) * chunk_bytes / shape.element_bytes);
}

constexpr float conv_cycles(const ConvShape& shape, const Machine& machine, const ConvPlan& plan) {
  const std::int64_t short_tiles = plan.ends_short ? shape.batch * plan.channel_tiles : 0;
  const float waves = 0.77F * real(plan.block_tiles) +
                      0.23F * real(ceil_div(plan.tiles - short_tiles, machine.multiprocessors));
  const float compute = packing_cycles(shape, plan) + waves * tile_cycles(shape, machine, plan) +
                        finishing_cycles(shape, plan);
  const float preparing = plan.self_prepared ? 0.F : plan.compact ? 10300.F : 3900.F;
  const float start =
      5200 + preparing * (shape.follows_statistics ? 0.37F : 1) + (plan.slides ? 2100.F : 0);
  return start + overlapped(compute, memory_cycles(shape, machine, plan), 0.21F);
}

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
         (!plan.compact || fallback_plan(shape, machine, plan).slots >= 2);
}

/// Whether a group of taps lies so far apart that a stage for each would be cheaper.
constexpr bool has_scattered_taps(const ConvShape& shape, const ConvPlan& plan) {
  return plan.step_groups > 1 && plan.steps_per_stage > 1 &&
         shape.dilation > plan.tile_length + 128;
}

/// Sliding, and then ever smaller stages. These repeat the halo but give more slots, so this stops
/// once there are enough.
template <class Visit>
constexpr void visit_stages(const ConvShape& shape, const Machine& machine, ConvChoice choice,
                            Visit& visit) {
  const auto offer = [&] {
    const ConvPlan plan = make_conv_plan(shape, machine, choice);
    if (machine.wgmma && has_scattered_taps(shape, plan)) return 0;
    if (can_run(shape, machine, plan)) visit(plan);
    return plan.slots;
  };
  choice.in_runs = choice.slides = true;
  if (choice.compact && std::int64_t{shape.taps - 1} * shape.dilation >= slide_rows) offer();
  choice.in_runs = choice.slides = false;
  const int steps = conv_steps(shape, choice.folded);
  for (int& groups = choice.step_groups; offer() < 3 && groups < steps;)
    groups = std::min(steps, groups + 1 + groups / 4);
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

inline ConvPlan choose_conv_plan(const ConvShape& shape, const Machine& machine) {
  const auto best =
      cheapest<ConvPlan>([&](auto visit) { for_each_conv_plan(shape, machine, visit); },
                         [&](const ConvPlan& plan) { return conv_cycles(shape, machine, plan); });
  if (best.slots < 2) throw Error("the shared memory limit is too low for the convolution");
  constexpr int most = std::numeric_limits<int>::max() / 4;
  if (best.tiles * best.column_workers > most) throw Error("the tensor is too large");
  if (packed_chunks(shape, best) > most / 2) throw Error("the weight is too large");
  return best;
}

/// Choosing can take longer than launching, so a thread remembers its last few dozen choices.
inline ConvPlan plan_conv(const ConvShape& shape, const Machine& machine) {
  struct Choice {
    ConvShape shape;
    Machine machine;
    ConvPlan plan{};
  };
  thread_local std::array<Choice, 64> recent;
  thread_local std::size_t count = 0;
  for (const Choice& choice : recent) {
    if (choice.shape == shape && choice.machine == machine) return choice.plan;
  }
  const ConvPlan plan = choose_conv_plan(shape, machine);
  recent[count++ % recent.size()] = {shape, machine, plan};
  return plan;
}

}  // namespace atrous::plan
