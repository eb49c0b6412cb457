// The convolution's cost model. Its estimates are in clock cycles, and good for ranking plans.
#pragma once

#include "plan/conv_plan.hpp"
#include "plan/costs.hpp"

namespace atrous::plan {

class ConvCost {
 public:
  constexpr ConvCost(const ConvShape& shape, const Machine& machine, const ConvPlan& plan,
                     const Costs& costs)
      : shape_(shape), machine_(machine), plan_(plan), costs_(costs) {}

  [[nodiscard]] constexpr float cycles() const {
    // Each tile but the first finishes the one before.
    const float compute = packing() + tile(0) + std::max(waves() - 1, 0.F) * tile(finishing()) +
                          costs_.last_finishing_share * finishing();
    return preparing() + costs_.first_window_row * real(plan_.window_rows) +
           overlapped(compute, memory(), costs_.memory_friction);
  }

 private:
  [[nodiscard]] constexpr float preparing() const {
    if (plan_.self_prepared)
      return shape_.follows_statistics ? costs_.norms_from_statistics : costs_.norms_from_buffers;
    const float prepare = plan_.compact ? costs_.compact_prepare_kernel : costs_.prepare_kernel;
    return prepare * (shape_.follows_statistics ? costs_.prepare_after_statistics_share : 1) +
           (plan_.slides ? costs_.first_sliding_window : 0);
  }

  /// What a block spends on packing the weights itself.
  [[nodiscard]] constexpr float packing() const {
    if (!plan_.self_prepared) return 0;
    const bool transposes = plan_.transposes_weights && shape_.has_plain_weights;
    return (transposes ? costs_.transposed_weight_byte : costs_.gathered_weight_byte) *
           real(packed_chunks(shape_, plan_) * chunk_bytes);
  }

  /// The tiles of the busiest block. Short ones come last.
  [[nodiscard]] constexpr float waves() const {
    const std::int64_t short_tiles = plan_.ends_short ? shape_.batch * plan_.channel_tiles : 0;
    const float whole = real(ceil_div(plan_.tiles - short_tiles, machine_.multiprocessors));
    return whole + costs_.short_tile_share * (real(plan_.block_tiles) - whole);
  }

  [[nodiscard]] constexpr float tile(float finishing) const {
    const float steps = real(plan_.steps) / real(plan_.step_groups);
    const float stages = real(plan_.depth_steps) * real(shape_.products) * real(plan_.step_groups);
    const float multiply = steps * step_multiplying();
    const float block =
        stages * stage(steps, multiply) +
        tile_bytes() * (plan_.stashes ? costs_.stashed_result_byte : costs_.result_byte) +
        (plan_.buffering == Buffering::half ? costs_.half_buffer_stall_share * finishing : 0);
    return overlapped(block, consumer(stages * multiply, finishing), costs_.consumer_friction);
  }

  /// Bound by the tensor cores, shared memory's bandwidth, or the time to refill a slot.
  [[nodiscard]] constexpr float stage(float steps, float multiply) const {
    const float rows = real(plan_.window_rows);
    const float weight_bytes = plan_.resident ? 0 : steps * real(plan_.step_weight_bytes);
    const float shared = steps * step_operands() + weight_bytes / shared_cycle_bytes +
                         rows * (plan_.compact ? costs_.compact_staged_row : costs_.staged_row);
    const float refill = costs_.refill_latency + costs_.refill_weight_byte * weight_bytes +
                         rows * (plan_.compact ? costs_.compact_refill_row : costs_.refill_row);
    const float supply = std::max(refill / real(producer_teams(plan_.slots)),
                                  (refill + multiply) / real(plan_.slots));
    return overlapped(std::max(multiply, shared), supply, costs_.stage_friction);
  }

  /// A consumer waits for its own matrix instructions, and does all else one thing at a time. A
  /// swapped one has the time of two tiles for that.
  [[nodiscard]] constexpr float consumer(float tile_multiplying, float finishing) const {
    const float handover = real(plan_.columns) *
                           (plan_.folded ? costs_.folded_handover_column : costs_.handover_column);
    if (plan_.swapped) return (tile_multiplying + finishing + handover) / 2;
    return (machine_.wgmma ? tile_multiplying / 2 : tile_multiplying) +
           costs_.turn * real(plan_.turns) + finishing + handover;
  }

  /// What a consumer spends on finishing one tile.
  [[nodiscard]] constexpr float finishing() const {
    float slice = costs_.slice;
    if (shape_.is_ragged())
      slice += plan_.overlaps ? costs_.slice_overlapped_ends : costs_.slice_ragged_ends;
    if (shape_.addend != Addend::none)
      slice += plan_.stashes ? costs_.slice_addend_stash : costs_.slice_addend_load;
    if (shape_.is_gradient) slice += costs_.slice_gradient;
    return real(plan_.slices) * slice;
  }

  /// What one step of a tile takes of the tensor cores' time: a cycle for 128 rows of a column.
  [[nodiscard]] constexpr float step_multiplying() const {
    if (plan_.swapped) return real(swapped_positions) * swapped_channels / max_tile_rows;
    return real(plan_.columns) * (machine_.wgmma ? 1 : costs_.mma_sync_column);
  }

  /// What it takes of shared memory's. Each wgmma reads its 64 rows and all its columns.
  [[nodiscard]] constexpr float step_operands() const {
    if (!machine_.wgmma) return real(plan_.columns) * costs_.mma_sync_operand_column;
    const int rows = plan_.swapped ? swapped_positions / 64 * (64 + swapped_channels)
                                   : 2 * (plan_.columns + (plan_.columns == 256 ? 128 : 64));
    return real(rows) * depth_bytes / shared_cycle_bytes;
  }

  [[nodiscard]] constexpr float memory() const {
    float outputs = shape_.is_gradient ? 2 : 1;
    if (shape_.addend == Addend::other) outputs += 1;
    if (shape_.addend == Addend::input) outputs += addend_misses();
    const float channels = real(shape_.in_channels) + outputs * real(shape_.out_channels);
    return channels * real(shape_.batch * shape_.out_length * shape_.element_bytes) /
           real(machine_.multiprocessors) / costs_.memory_bytes_per_cycle;
  }

  /// The more a block moves before it reads its input again, the less of it the L2 cache has left.
  [[nodiscard]] constexpr float addend_misses() const {
    const int row_bytes = depth_channels(plan_.operand_bytes) * shape_.element_bytes;
    const float tile_share = plan_.stashes                        ? 0
                             : plan_.buffering == Buffering::half ? costs_.half_buffer_lag_share
                                                                  : costs_.tile_lag_share;
    const float lag =
        costs_.ring_lag_share * real(plan_.slots) * real(plan_.window_rows) * real(row_bytes) +
        tile_share * tile_bytes();
    return std::clamp((lag - costs_.l2_free_lag_bytes) / costs_.l2_fading_lag_bytes, 0.F, 1.F);
  }

  [[nodiscard]] constexpr float tile_bytes() const {
    return real(plan_.tile_length) * real(plan_.tile_channels) * real(shape_.element_bytes);
  }

  const ConvShape& shape_;
  const Machine& machine_;
  const ConvPlan& plan_;
  const Costs& costs_;
};

}  // namespace atrous::plan
