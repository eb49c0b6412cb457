// The weight gradient's cost model. Its estimates are in clock cycles, and good for ranking plans.
#pragma once

#include "plan/costs.hpp"
#include "plan/weight_gradient_plan.hpp"

namespace atrous::plan {

class WeightGradientCost {
 public:
  constexpr WeightGradientCost(const ConvShape& shape, const Machine& machine,
                               const WeightGradientPlan& plan, const Costs& costs)
      : shape_(shape), machine_(machine), plan_(plan), costs_(costs) {}

  [[nodiscard]] constexpr float cycles(bool has_rider) const {
    const float rounds = real(plan_.rounds);
    const float stages =
        rounds *
        real(ceil_div(plan_.round_batch * plan_.length_stages, plan_.splits) * shape_.products);
    const float results =
        costs_.gradient_result_column * real(plan_.tile.columns) * real(plan_.tile.fragments);
    const float block =
        rounds * (producing() + results) + stages * stage() + (has_rider ? rider(stages) : 0);
    const float adding = costs_.partial_sum * real(plan_.partial_floats * plan_.splits) /
                         real(machine_.multiprocessors);
    return real(ceil_div(plan_.patches, machine_.multiprocessors)) * block +
           rounds * (prestaging() + adding);
  }

 private:
  /// Bound by the tensor cores, shared memory's bandwidth, or its producers.
  [[nodiscard]] constexpr float stage() const {
    const int depth_steps = plan_.stage_length * shape_.element_bytes / depth_bytes;
    const float instructions = real(depth_steps) * real(plan_.tile.fragments);
    const float columns = real(plan_.tile.columns);
    const float multiply = instructions * columns * (machine_.wgmma ? 1 : costs_.mma_sync_column) +
                           costs_.gradient_stage;
    // Two warpgroups each read 64 rows and all columns.
    const float operand_bytes = instructions * 2 * (64 + columns) * depth_bytes;
    const float staged_bytes =
        real(plan_.slot_bytes) * (plan_.prestaged ? 1 : costs_.gradient_staging_passes);
    // mma.sync takes issue slots and shared-memory loads from the producers.
    const float friction =
        machine_.wgmma ? costs_.wgmma_producer_friction : costs_.mma_sync_producer_friction;
    return std::max((operand_bytes + staged_bytes) / shared_cycle_bytes,
                    overlapped(multiply, producing(), friction));
  }

  [[nodiscard]] constexpr float producing() const {
    if (plan_.prestaged) return real(plan_.slot_bytes) / costs_.prestaged_bytes_per_cycle;
    const int operands =
        ceil_div(plan_.planes + plan_.tile.columns / band_channels, producer_warps);
    const float operand =
        costs_.gradient_operand_latency +
        real(std::max(plan_.plane_bytes, plan_.band_bytes)) / costs_.gradient_warp_bytes_per_cycle;
    return std::max(real(operands) * operand,
                    real(plan_.slot_bytes) / costs_.gradient_block_bytes_per_cycle);
  }

  /// A warp carries one item of the pass through each stage, and does the rest afterwards.
  [[nodiscard]] constexpr float rider(float stages) const {
    const int chunks = plan_.tile.rider_chunks();
    const std::int64_t per_row =
        ceil_div(shape_.in_length * shape_.element_bytes, 32 * chunks * chunk_bytes);
    const float items = real(shape_.batch * shape_.in_channels * per_row) /
                        real(plan_.patches * plan_.splits * consumer_warps);
    return costs_.rider_item_in_stage * std::min(items, stages) +
           costs_.rider_chunk_after_stages * real(chunks) * std::max(items - stages, 0.F);
  }

  [[nodiscard]] constexpr float prestaging() const {
    if (!plan_.prestaged) return 0;
    const float chunks = real(plan_.round_batch * prestaged_shape(shape_, plan_).sample_chunks());
    return costs_.prestage_round + costs_.prestaged_chunk * chunks / real(machine_.multiprocessors);
  }

  const ConvShape& shape_;
  const Machine& machine_;
  const WeightGradientPlan& plan_;
  const Costs& costs_;
};

}  // namespace atrous::plan
