// Tiling of the convolution kernel.
//
// A block's consumers are workers (2 warpgroups, or 8 warps), arranged in `row_workers` rows of
// output channels by `column_workers` columns of positions, unless the plan is swapped. A tile's
// reduction is a series of stages: 32 bytes of input channels by a group of steps. A step is one
// tap, or two when folded.
#pragma once

#include <algorithm>
#include <cstdint>

#include "plan/layout.hpp"
#include "plan/machine.hpp"

namespace atrous::plan {

inline constexpr int max_tile_rows = 128;
inline constexpr int min_compact_columns = 128;

/// The tile of a swapped plan, and the channels that each of a worker's warps finishes.
inline constexpr int swapped_positions = 192;
inline constexpr int swapped_channels = 96;
inline constexpr int swapped_warp_rows = swapped_channels / 4;

/// What a warp's buffer holds of a tile.
enum class Buffering : std::uint8_t {
  whole,
  half,     ///< For fp32 only. The other half is finished before the next tile starts.
  stashed,  ///< Whole, and the addend too: it is copied while the L2 cache still has the input.
};

struct ConvChoice {
  int columns = 0;  ///< Accumulator columns of a worker.
  int row_workers = 1;
  /// 32 output channels fill 64 rows twice, for two neighbouring taps. The halves are added one
  /// dilation apart, which costs that many columns.
  bool folded = false;
  int step_groups = 1;
  /// Each block keeps all the weights. Otherwise they come with every stage.
  bool resident = false;
  /// It also packs them and works out the norm itself, which saves a launch.
  bool self_prepared = false;
  Buffering buffering = Buffering::whole;
  /// fp32 operands are scaled and multiplied as fp16, which has tf32's precision at twice its rate.
  /// A block whose values do not fit starts again with `native_plan`.
  bool compact = false;
  /// A block takes a run of neighbouring tiles. Otherwise the blocks take tiles in turn.
  bool in_runs = false;
  /// In a run, each compact stage has a slot of its own, which keeps the rows that the next tile
  /// reads too. Native operands gain too little by it.
  bool slides = false;
  /// Neighbouring workers share a few columns, so that ragged rows have loose ends only where they
  /// start and end.
  bool overlaps = false;
  /// The matrix instructions take positions as their rows, so a tile can have 96 channels. Each
  /// worker has tiles of its own.
  bool swapped = false;
};

struct ConvPlan : ConvChoice {
  int column_workers;
  bool stashes;  ///< Whether `buffering` is `stashed`. The kernels test a flag more quickly.
  int operand_bytes;
  /// A chunk of packed weights holds eight rows, rather than a plane's eight input channels.
  bool transposes_weights;

  int tile_rows;      ///< Rows of weights.
  int warp_channels;  ///< Output channels. They are spread evenly, so some rows may be spare.
  int tile_channels;
  int channel_step;   ///< Between the rows of a warp.
  int worker_length;  ///< Positions that a worker finishes.
  int tile_length;
  int channel_tiles;
  std::int64_t length_tiles;
  std::int64_t tiles;
  bool ends_short;  ///< A sample's last tile follows others, and is at most half as long.
  int blocks;
  int block_tiles;  ///< At most.

  int depth_steps;
  int steps;
  int steps_per_stage;
  int window_rows;
  int kept_rows;  ///< By a window that slides.
  /// A worker multiplies a stage in one turn, or in several if the epilogue has more slices to put
  /// between them.
  int steps_per_turn;
  int turns;  ///< Of one tile.

  /// Shared memory holds the barriers, the slots, the warps' buffers, and anything resident.
  int plane_bytes;
  int weight_plane_chunks;
  int step_weight_bytes;
  int slot_bytes;
  int slots;   ///< Below 2 if the choice does not fit.
  int pieces;  ///< Of a warp's results.
  int slices;  ///< Two to a piece, less any last ones that have only spare rows.
  int buffer_pieces;
  int buffer_bytes;
  int norms_offset;    ///< From the last slot's end.
  int weights_offset;  ///< Likewise if resident, or else from a slot's start.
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

constexpr int operand_bytes_of(const ConvShape& shape, const ConvChoice& choice) {
  return choice.compact ? 2 : shape.element_bytes;
}

/// Only wgmma reads them, and only 16-bit ones.
constexpr bool has_transposed_weights(bool wgmma, int element_bytes, bool is_gradient) {
  return wgmma && element_bytes == 2 && !is_gradient;
}

/// Where 16-bit rows lie an odd distance apart, pairs of warps deal out their channels in turn. A
/// warp's rows are then equally aligned if four apart, as at any other distance.
constexpr int warp_channel_step(const Machine& machine, std::int64_t pitch_bytes) {
  return machine.wgmma && pitch_bytes % 4 != 0 ? 2 : 1;
}

/// The output channels of a warp's rows. With `Channels`' arithmetic, the widest kernels spill.
struct RowChannels {
  int first;
  int step;

  [[nodiscard]] constexpr int at(int row) const { return first + row * step; }
};

/// `warp` counts down the rows of all channel tiles.
constexpr RowChannels channels_of_warp(int warp, int warp_channels, int step) {
  return {(warp & -step) * warp_channels + (warp & (step - 1)), step};
}

/// How many warps lie one above the other in a tile, and how many channels each has room for.
constexpr int stacked_warps(const ConvPlan& plan) {
  return consumer_warps / (plan.swapped ? 2 : plan.column_workers);
}
constexpr int warp_rows(const ConvPlan& plan) {
  return plan.tile_rows / (plan.folded ? 2 : 1) / stacked_warps(plan);
}

/// The slices that have channels, and wait for the next tile.
constexpr int deferred_slices(const ConvPlan& plan) {
  if (plan.stashes) return 2 * plan.pieces;
  return std::max(1, plan.slices - 2 * (plan.pieces - plan.buffer_pieces));
}

/// A deeper ring only pushes what the epilogue reads again out of the L2 cache: on an H100, that
/// is free until each multiprocessor has moved on by about 64 KB, and comes from memory by 192 KB.
constexpr int useful_slots(int window_rows) {
  return std::clamp(60 * 1024 / (window_rows * depth_bytes), 4, max_slots);
}

constexpr void lay_out_shared_memory(const ConvShape& shape, const Machine& machine,
                                     ConvPlan& plan) {
  const int element_bytes = shape.element_bytes;
  const int row_groups = warp_rows(plan) / 8;
  plan.pieces =
      row_groups * plan.columns * element_bytes / piece_bytes(element_bytes, plan.columns);
  plan.slices = 2 * plan.pieces - (warp_rows(plan) - plan.warp_channels) / 4;
  plan.buffer_pieces = plan.buffering == Buffering::half ? plan.pieces / 2 : plan.pieces;
  plan.stashes = plan.buffering == Buffering::stashed;
  plan.buffer_bytes = plan.buffer_pieces * 8 * piece_pitch(element_bytes, plan.columns);
  if (plan.stashes)
    plan.buffer_bytes += 2 * plan.pieces * slice_stash_bytes(element_bytes, plan.columns);

  // The spare chunk spreads the packing threads' stores over the banks.
  plan.weight_plane_chunks = plan.tile_rows + (plan.self_prepared ? 1 : 0);
  plan.step_weight_bytes = plan.weight_plane_chunks * depth_bytes;
  const int new_rows =
      plan.slides ? round_up(plan.window_rows - plan.kept_rows, block_rows) : plan.window_rows;
  plan.plane_bytes =
      plan.kept_rows * chunk_bytes + plane_bytes(element_bytes, plan.operand_bytes, new_rows);
  plan.slot_bytes = 2 * plan.plane_bytes;
  int fixed_bytes = consumer_warps * plan.buffer_bytes;
  if (plan.resident) {
    plan.norms_offset = fixed_bytes;
    plan.weights_offset =
        fixed_bytes + (plan.self_prepared ? round_up(shape.in_channels, 32) * chunk_bytes : 0);
    fixed_bytes = plan.weights_offset +
                  plan.depth_steps * shape.products * plan.steps * plan.step_weight_bytes;
  } else {
    plan.weights_offset = plan.slot_bytes;
    plan.slot_bytes += plan.steps_per_stage * plan.step_weight_bytes;
  }
  fixed_bytes += barrier_bytes;
  plan.slots = std::min(plan.slides ? plan.depth_steps : useful_slots(plan.window_rows),
                        (machine.shared_bytes - fixed_bytes) / plan.slot_bytes);
  plan.shared_bytes = fixed_bytes + plan.slots * plan.slot_bytes;
}

constexpr void divide_into_turns(const ConvShape& shape, const Machine& machine, ConvPlan& plan) {
  const int slices = machine.wgmma ? deferred_slices(plan) : 0;
  const int last_steps = plan.steps - (plan.step_groups - 1) * plan.steps_per_stage;
  const int passes = plan.depth_steps * shape.products;
  const int wanted = std::max(1, ceil_div(slices, passes * plan.step_groups));
  for (int& steps = plan.steps_per_turn = ceil_div(plan.steps_per_stage, wanted);; --steps) {
    plan.turns = passes * ((plan.step_groups - 1) * ceil_div(plan.steps_per_stage, steps) +
                           ceil_div(last_steps, steps));
    if (plan.turns >= slices || steps == 1) return;
  }
}

constexpr void deal_out_tiles(const Machine& machine, ConvPlan& plan) {
  // Even an empty batch has a norm to record. Plans with more tiles than an int holds are refused.
  const auto tiles = static_cast<int>(std::clamp<std::int64_t>(plan.tiles, 1, 1 << 30));
  plan.block_tiles = ceil_div(tiles, machine.multiprocessors);
  plan.blocks =
      plan.in_runs ? ceil_div(tiles, plan.block_tiles) : std::min(tiles, machine.multiprocessors);
}

constexpr ConvPlan make_conv_plan(const ConvShape& shape, const Machine& machine,
                                  const ConvChoice& choice) {
  ConvPlan plan{};
  static_cast<ConvChoice&>(plan) = choice;
  plan.column_workers =
      choice.swapped ? 1 : (machine.wgmma ? 2 : consumer_warps) / choice.row_workers;
  plan.operand_bytes = operand_bytes_of(shape, choice);
  plan.transposes_weights =
      has_transposed_weights(machine.wgmma, shape.element_bytes, shape.is_gradient);

  plan.tile_rows =
      choice.swapped ? swapped_channels : choice.row_workers * (machine.wgmma ? 64 : 32);
  plan.channel_tiles = ceil_div(shape.out_channels, stacked_warps(plan) * warp_rows(plan));
  plan.warp_channels =
      round_up(ceil_div(shape.out_channels, plan.channel_tiles * stacked_warps(plan)), 4);
  plan.channel_step = warp_channel_step(machine, shape.out_length * shape.element_bytes);
  plan.tile_channels = stacked_warps(plan) * plan.warp_channels;
  const int lost_columns = (choice.folded ? shape.dilation : 0) +
                           (choice.overlaps ? overlap_columns(shape.element_bytes) : 0);
  plan.worker_length = choice.columns - round_up(lost_columns, 8);
  plan.tile_length = plan.column_workers * plan.worker_length;
  plan.length_tiles = ceil_div(shape.out_length, plan.tile_length);
  plan.tiles = shape.batch * plan.length_tiles * plan.channel_tiles;
  plan.ends_short = !plan.in_runs && plan.length_tiles > 1 &&
                    2 * ((shape.out_length - 1) % plan.tile_length) < plan.tile_length;
  deal_out_tiles(machine, plan);

  plan.depth_steps = ceil_div(shape.in_channels, depth_channels(plan.operand_bytes));
  plan.steps = conv_steps(shape, choice.folded);
  plan.steps_per_stage = ceil_div(plan.steps, choice.step_groups);
  plan.step_groups = ceil_div(plan.steps, plan.steps_per_stage);
  const int halo_taps = plan.step_groups == 1
                            ? first_tap(plan.steps - 1, shape.taps, choice.folded)
                            : (plan.steps_per_stage - 1) * (choice.folded ? 2 : 1);
  const std::int64_t halo = std::int64_t{halo_taps} * shape.dilation;
  if (halo > machine.shared_bytes || plan.steps_per_stage > machine.shared_bytes) return plan;
  plan.window_rows = plan.tile_length - plan.worker_length + plan.columns + static_cast<int>(halo);
  plan.kept_rows = plan.slides ? (plan.window_rows - plan.tile_length) / 8 * 8 : 0;
  lay_out_shared_memory(shape, machine, plan);
  divide_into_turns(shape, machine, plan);
  return plan;
}

/// The same tiles with operands of the tensors' own type.
constexpr ConvPlan native_plan(const ConvShape& shape, const Machine& machine, ConvChoice choice) {
  choice.compact = choice.resident = choice.slides = false;
  return make_conv_plan(shape, machine, choice);
}

/// Where the part of a window that starts at `row` ends. Raw fp32 input takes twice the room of
/// compact operands, so a sliding plane is first filled in several parts.
constexpr int end_of_part(const ConvPlan& plan, int row) {
  if (row >= plan.kept_rows) return plan.window_rows;
  const int raw_blocks =
      (plan.plane_bytes - plane_lead_bytes - row * chunk_bytes) / (2 * block_bytes);
  const int end = row + (raw_blocks - 1) * block_rows;
  return end < plan.kept_rows ? end : plan.kept_rows;
}

/// How many pieces the epilogue cuts a channel's row of one sample into.
constexpr std::int64_t pieces_per_row(const ConvShape& shape, const ConvPlan& plan) {
  return ceil_div(shape.out_length, plan.worker_length) * plan.columns * shape.element_bytes /
         piece_bytes(shape.element_bytes, plan.columns);
}

/// A stage is filled by a team of producer warps. There are never more teams than slots: one that
/// ran two rounds ahead would misread the barrier's parity.
inline constexpr int team_warps = 2;
constexpr int producer_teams(int slots) { return std::min(slots, producer_warps / team_warps); }

/// Packed weights are [slab][step][plane][row] chunks, and slabs are [channel tile][depth step]
/// [product].
constexpr int first_packed_chunk(const ConvPlan& plan, int slab, int step, int plane) {
  return ((slab * plan.steps + step) * 2 + plane) * plan.weight_plane_chunks;
}

constexpr std::int64_t packed_chunks(const ConvShape& shape, const ConvPlan& plan) {
  return std::int64_t{plan.channel_tiles} * plan.depth_steps * shape.products * plan.steps * 2 *
         plan.tile_rows;
}

/// Holds for every plan, so that sizing a workspace needs no planning.
constexpr std::int64_t max_packed_chunks(const ConvShape& shape, int operand_bytes) {
  return std::int64_t{round_up(shape.out_channels, max_tile_rows)} * shape.products * shape.taps *
         2 * ceil_div(shape.in_channels, depth_channels(operand_bytes));
}

}  // namespace atrous::plan
