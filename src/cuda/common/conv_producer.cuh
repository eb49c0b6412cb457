// The convolution kernel's producers: they fill the ring with planes of the input, and weights.
#pragma once

#include "cuda/common/conv_work.cuh"
#include "cuda/common/ring.cuh"

namespace atrous::cuda {

/// Teams of producer warps take stages in turn, so that their memory latencies overlap.
template <class Arch, class T, bool Split>
__device__ void produce_conv_stages(const ConvWork& work, const Prologue& prologue, Ring ring,
                                    int warp) {
  const plan::ConvPlan& plan = work.plan;
  const int teams = plan::producer_teams(plan.slots);
  const int team_size = plan::team_size(plan.slots);
  const int first_plane = team_size == 2 ? warp % 2 : 0;
  const int last_plane = team_size == 2 ? first_plane : 1;
  int stage = team_size == 2 ? warp / 2 : warp;
  if (stage >= teams) return;
  ring.advance(stage);

  for (int tile_index = static_cast<int>(blockIdx.x);; stage += teams) {
    for (; stage >= work.stages; stage -= work.stages) tile_index += static_cast<int>(gridDim.x);
    if (tile_index >= work.tiles) return;
    const Tile tile = work.tile_at(tile_index);
    const auto [depth_product, step_group] = work.step_groups.divide(stage);
    const int first_channel = (Split ? depth_product / 3 : depth_product) * 2 * chunk_elements<T>;
    const int first_step = step_group * plan.steps_per_stage;
    const Window<T> window(work.input, tile.sample,
                           std::int64_t{tile.length_tile} * plan.tile_length - work.shape.pad_left +
                               std::int64_t{work.first_tap(first_step)} * work.shape.dilation,
                           plan.window_rows);

    const SharedAddress planes = ring.data() + plan::plane_lead_bytes;
    ring.await_empty();
#pragma unroll 1
    for (int p = first_plane; p <= last_plane; ++p) {
      request_plane(window, first_channel + p * chunk_elements<T>, planes + p * plan.plane_bytes);
    }
    // The input is older than the previous kernel, which only makes the weights and the norm.
    ptx::await_previous_kernel();
#pragma unroll 1
    for (int p = first_plane; p <= last_plane; ++p) {
      request_norms<T>(prologue, first_channel + p * chunk_elements<T>, work.shape.in_channels,
                       planes + p * plan.plane_bytes);
    }
    if (first_plane == 0) {
      const std::int64_t step =
          (std::int64_t{tile.channel_tile} * plan.depth_steps * work.shape.products +
           depth_product) *
              plan.steps +
          first_step;
      Arch::request_packed(
          ring.data() + 2 * plan.plane_bytes, work.packed_weights + step * 2 * plan.tile_rows,
          work.steps_from(first_step) * plan.step_weight_bytes, ring.full_barrier());
    }
    ptx::commit_copies();
    ptx::await_copies<0>();
    __syncwarp();
#pragma unroll 1
    for (int p = first_plane; p <= last_plane; ++p) {
      finish_plane<T, Split>(window, prologue, first_channel + p * chunk_elements<T>,
                             first_operand_part(depth_product % 3), planes + p * plan.plane_bytes);
    }
    ring.mark_full();
    ring.advance(teams);
  }
}

}  // namespace atrous::cuda
