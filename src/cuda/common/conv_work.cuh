// What the convolution kernel's producers and consumers both know.
#pragma once

#include "cuda/common/output_rows.cuh"
#include "cuda/common/stage_plane.cuh"
#include "plan/conv_plan.hpp"

namespace atrous::cuda {

struct ConvOperands {
  plan::ConvShape shape;
  plan::ConvPlan plan;
  Source input;
  Prologue prologue;
  const Words* packed_weights;
};

struct Tile {
  int sample;
  int length_tile;
  int channel_tile;
};

struct ConvWork : ConvOperands {
  int tiles;
  int stages;  // Of one tile.
  int stretches_per_sample;
  int hop_bytes;        // From one step's input to the next one's.
  int first_hop_bytes;  // From the very first step's.
  Divisor channel_tiles;
  Divisor length_tiles;
  Divisor step_groups;

  explicit ConvWork(const ConvOperands& operands)
      : ConvOperands(operands),
        tiles(static_cast<int>(plan.tiles)),
        stages(plan.depth_steps * shape.products * plan.step_groups),
        stretches_per_sample(static_cast<int>(ceil_div(shape.out_length, plan.worker_length))),
        hop_bytes(hop_after(1)),
        first_hop_bytes(hop_after(0)),
        channel_tiles(plan.channel_tiles),
        length_tiles(static_cast<int>(plan.length_tiles)),
        step_groups(plan.step_groups) {}

  /// Neighbouring blocks take the same positions, so that they share x in the L2 cache.
  __device__ Tile tile_at(int index) const {
    const auto [rest, channel_tile] = channel_tiles.divide(index);
    const auto [sample, length_tile] = length_tiles.divide(rest);
    return {sample, length_tile, channel_tile};
  }
  __host__ __device__ int first_tap(int step) const {
    return plan::first_tap(step, shape.taps, plan.folded);
  }
  __device__ int steps_from(int first_step) const {
    return min(plan.steps_per_stage, plan.steps - first_step);
  }

 private:
  int hop_after(int step) const {
    if (plan.steps_per_stage == 1) return 0;
    return (first_tap(step + 1) - first_tap(step)) * shape.dilation * plan::chunk_bytes;
  }
};

template <class Finisher>
struct ConvParams {
  ConvWork work;
  Finisher finisher;
  Alignment alignment;
};

}  // namespace atrous::cuda
