// What the convolution kernel's producers and consumers both know.
#pragma once

#include "cuda/conv/output_rows.cuh"
#include "cuda/stage/plane.cuh"
#include "cuda/weights/prepare.cuh"
#include "plan/conv_plan.hpp"

namespace atrous::cuda {

/// What a convolution kernel is compiled for.
template <int Columns, bool Folded = false, bool Split = false, bool Swapped = false>
struct ConvForm {
  static_assert(Columns % 32 == 0, "results are stored four blocks of 8 columns at a time");
  static_assert(!Folded || Columns > plan::max_folded_dilation + 8, "some columns must remain");
  static_assert(Folded + Split + Swapped <= 1);

  static constexpr int columns = Columns;
  static constexpr bool folded = Folded;
  static constexpr bool split = Split;
  static constexpr bool swapped = Swapped;
  static constexpr int stage_readers = plan::consumer_warps / (Swapped ? 2 : 1);
};
using SwappedForm = ConvForm<plan::swapped_positions, false, false, true>;

template <class Arch, class T, class Finisher>
inline constexpr bool transposes_weights =
    plan::has_transposed_weights(Arch::is_hopper, element_bytes<T>, Finisher::is_gradient);

/// Such a finisher has kernels only for the plain routes, and the forms that `can_measure` accepts.
template <class Finisher>
inline constexpr bool is_measuring = requires { &Finisher::measured; };

/// The widest folded tile of floats has no registers to spare.
constexpr bool can_measure(int element_bytes, int columns, bool folded) {
  return element_bytes == 2 || columns < 256 || !folded;
}
constexpr bool can_measure(const plan::ConvShape& shape, const plan::ConvPlan& plan) {
  return shape.products == 1 && !plan.swapped &&
         can_measure(shape.element_bytes, plan.columns, plan.folded);
}

template <class Arch, class T, class Form, class Finisher>
inline constexpr bool can_compact =
    Arch::is_hopper && std::is_same_v<T, float> && !Form::split && !Finisher::is_gradient &&
    Form::columns >= plan::min_compact_columns;

/// See plan::PlaneOrder. That code slows the producers with the fewest registers, or spills.
constexpr bool stages_pairs(bool is_gradient, int columns) { return !is_gradient && columns < 256; }

/// What a compact plan needs beyond its native plan's memory.
struct CompactBuffers {
  Words* packed_weights = nullptr;
  ChannelNorm* norm = nullptr;
  float* output_units = nullptr;
};

struct ConvOperands {
  plan::ConvShape shape;
  Signal input;
  Array weight;
  NormJob norm{};
  Activation pre{};
  Words* packed_weights = nullptr;
  CompactBuffers compact{};
  const void* packed_ahead = nullptr;  // In place of `packed_weights`, with nothing to prepare.
};

struct Tile {
  int sample;
  int length_tile;
  int channel_tile;
};

struct ConvWork : Preparation {
  Source input;
  Prologue prologue;
  const float* output_units;  // Only if compact.
  int tiles;
  int tile_stride;         // From one of a block's tiles to the next.
  bool changes_channels;   // Between a block's tiles.
  bool awaits_input;       // No launch before this one has waited for it.
  int stages;              // Of one tile.
  int turns_per_slice;     // Of the epilogue.
  int ring_channels;       // Of the input, that the slots hold at once.
  int prefetching_blocks;  // Enough for a thread to each line of the weights.
  int stretches_per_sample;
  int last_length;     // Of a sample's last stretch.
  int most_reach;      // Of a patch.
  int hop_rows;        // From one step's input to the next one's.
  int first_hop_rows;  // From the very first step's.
  Divisor channel_tiles;
  Divisor long_tiles;  // Of a sample: all but a short last one.
  int batch_long_tiles;
  Divisor step_groups;

  ConvWork(const ConvOperands& operands, const plan::ConvPlan& conv_plan)
      : ConvWork(operands, conv_plan, source_of(operands, conv_plan)) {}

  ConvWork(const ConvOperands& operands, const plan::ConvPlan& conv_plan, const Source& source)
      : Preparation(operands.shape, conv_plan, operands.weight, source.order, operands.norm,
                    packed_of(operands, conv_plan)),
        input(source),
        prologue{plan.compact ? operands.compact.norm : norm.table, operands.pre},
        output_units(operands.compact.output_units),
        tiles(static_cast<int>(plan.tiles)),
        tile_stride(plan.in_runs ? 1 : plan.blocks),
        changes_channels(tile_stride % plan.channel_tiles != 0),
        awaits_input(plan.self_prepared ? norm.batch.sums == nullptr
                                        : operands.packed_ahead != nullptr),
        stages(plan.depth_steps * shape.products * plan.step_groups),
        turns_per_slice(std::max(1, plan.turns / plan::deferred_slices(plan))),
        ring_channels(
            std::min(shape.in_channels, plan.slots * plan::depth_channels(plan.operand_bytes))),
        prefetching_blocks(ceil_div(
            pack.items,
            consumer_threads * plan::line_bytes / (pack_item_values * size_of(pack.weight.type)))),
        stretches_per_sample(static_cast<int>(ceil_div(shape.out_length, plan.worker_length))),
        last_length(static_cast<int>((shape.out_length - 1) % plan.worker_length) + 1),
        most_reach(plan.worker_length +
                   (plan.overlaps ? plan::overlap_columns(shape.element_bytes) : 0)),
        hop_rows(hop_after(1)),
        first_hop_rows(hop_after(0)),
        channel_tiles(plan.channel_tiles),
        long_tiles(static_cast<int>(plan.length_tiles) - (plan.ends_short ? 1 : 0)),
        batch_long_tiles(static_cast<int>(shape.batch) * long_tiles.value()),
        step_groups(plan.step_groups) {}

  __device__ int first_tile() const {
    return static_cast<int>(blockIdx.x) * (plan.in_runs ? plan.block_tiles : 1);
  }
  __device__ int end_tile() const {
    return min(tiles, first_tile() + plan.block_tiles * tile_stride);
  }

  /// Neighbouring blocks take the same positions, so that they share x in the L2 cache. Short
  /// tiles come last, where they even out the blocks' loads.
  __device__ Tile tile_at(int index) const {
    const auto [rest, channel_tile] = channel_tiles.divide(index);
    const auto [sample, length_tile] = long_tiles.divide(rest);
    const bool is_short = rest >= batch_long_tiles;
    return {is_short ? rest - batch_long_tiles : sample,
            is_short ? long_tiles.value() : length_tile, channel_tile};
  }
  /// `warp` counts down the rows of all channel tiles.
  __device__ plan::RowChannels channels_of_warp(int warp) const {
    return plan::channels_of_warp(warp, plan.warp_channels, plan.channel_step);
  }
  __device__ Patch patch_at(int sample, plan::RowChannels channels, int stretch,
                            bool exists) const {
    const int later = stretches_per_sample - 1 - stretch;
    const int left = (later < 2 ? later : 2) * plan.worker_length + last_length;
    const int reach = !exists ? 0 : left < most_reach ? left : most_reach;
    const int rows = ((shape.out_channels - 1 - channels.first) >> (channels.step - 1)) + 1;
    return {.sample = sample,
            .first_channel = channels.first,
            .rows = !exists                     ? 0
                    : rows < plan.warp_channels ? rows
                                                : plan.warp_channels,
            .stretch = stretch,
            .reach = reach};
  }
  template <class T>
  __device__ Window<T> window_of(const Tile& tile, int first_step, int row, int end) const {
    const std::int64_t position =
        std::int64_t{tile.length_tile} * plan.tile_length - shape.pad_left + row;
    return {input, tile.sample, position + std::int64_t{first_tap(first_step)} * shape.dilation,
            end - row};
  }
  __host__ __device__ int first_tap(int step) const {
    return plan::first_tap(step, shape.taps, plan.folded);
  }
  __device__ int steps_from(int first_step) const {
    return min(plan.steps_per_stage, plan.steps - first_step);
  }

  static Source source_of(const ConvOperands& operands, const plan::ConvPlan& conv_plan) {
    Source source = input_source(operands.shape, operands.input, conv_plan.operand_bytes);
    if (stages_pairs(operands.shape.is_gradient, conv_plan.columns))
      source.order.pair_the_rest(source.channels);
    return source;
  }

 private:
  static Words* packed_of(const ConvOperands& operands, const plan::ConvPlan& conv_plan) {
    if (operands.packed_ahead != nullptr)
      return static_cast<Words*>(const_cast<void*>(operands.packed_ahead));
    return conv_plan.compact ? operands.compact.packed_weights : operands.packed_weights;
  }

  int hop_after(int step) const {
    if (plan.steps_per_stage == 1) return 0;
    return (first_tap(step + 1) - first_tap(step)) * shape.dilation;
  }
};

template <class Finisher>
struct ConvParams {
  ConvWork compact;  // Unused unless its plan is compact.
  ConvWork native;   // With operands of the tensors' own type.
  Finisher finisher;
  Alignment alignment;
  SlicePitches<Finisher> slice_pitches;
};

}  // namespace atrous::cuda
