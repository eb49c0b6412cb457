// The convolution kernel's producers: they fill the ring with planes of the input, and weights.
#pragma once

#include "cuda/common/conv_work.cuh"
#include "cuda/common/ring.cuh"

namespace atrous::cuda {

/// Teams of two warps, one to a plane, take stages in turn, so that their memory latencies overlap.
template <class Arch, class T, bool Split>
__device__ void produce_conv_stages(const ConvWork& work, const Prologue& prologue, Ring ring,
                                    int warp) {
  const plan::ConvPlan& plan = work.plan;
  const int teams = plan::producer_teams(plan.slots);
  const int own_plane = warp % plan::team_warps;
  int stage = warp / plan::team_warps;
  if (stage >= teams) return;
  ring.advance(stage);
  ptx::await_previous_kernel();

  for (int tile_index = static_cast<int>(blockIdx.x);; stage += teams) {
    for (; stage >= work.stages; stage -= work.stages) tile_index += static_cast<int>(gridDim.x);
    if (tile_index >= work.tiles) return;
    const Tile tile = work.tile_at(tile_index);
    const auto [depth_product, step_group] = work.step_groups.divide(stage);
    const int first_step = step_group * plan.steps_per_stage;
    const int plane_index = (Split ? depth_product / 3 : depth_product) * 2 + own_plane;
    const Window<T> window = work.window_of<T>(tile, first_step);
    const Channels channels = window.channels_of(plane_index);
    const SharedAddress plane = ring.data() + plan::plane_lead_bytes + own_plane * plan.plane_bytes;

    ring.await_empty();
    request_plane(window, channels, plane);
    if (!plan.resident) {
      request_norms<T>(prologue, channels, work.shape.in_channels, plane);
      const int block = tile.channel_tile * plan.depth_steps * work.shape.products + depth_product;
      const int first_chunk = (block * plan.steps + first_step) * 2 * plan.tile_rows;
      if (own_plane == 0) {
        Arch::request_packed(ring.data() + plan.weights_offset, work.packed_weights + first_chunk,
                             work.steps_from(first_step) * plan.step_weight_bytes,
                             ring.full_barrier());
      }
    }
    ptx::commit_copies();
    ptx::await_copies<0>();
    __syncwarp();
    SharedAddress norms = lead_of(plane);
    if (plan.resident) {
      ring.await_prepared();
      norms = ring.end() + plan.norms_offset + plane_index * chunk_elements<T> * plan::chunk_bytes;
    }
    finish_plane<T, Split>(window, prologue, channels, first_operand_part(depth_product % 3), plane,
                           norms);
    ring.mark_full();
    ring.advance(teams);
  }
}

}  // namespace atrous::cuda
