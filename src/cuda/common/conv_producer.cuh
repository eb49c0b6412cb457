// The convolution kernel's producers: they fill the ring with planes of the input, and weights.
#pragma once

#include "cuda/common/conv_work.cuh"
#include "cuda/common/ring.cuh"
#include "cuda/common/stage_compact_plane.cuh"

namespace atrous::cuda {

/// Teams of two warps, one to a plane, take stages in turn, so that their memory latencies overlap.
/// Returns whether the values fit the `Operand` type.
template <class Arch, class T, class Operand, bool Split>
__device__ bool produce_conv_stages(const ConvWork& work, const Prologue& prologue, Ring ring) {
  constexpr bool is_compact = !std::is_same_v<T, Operand>;
  const plan::ConvPlan& plan = work.plan;
  const bool is_resident = !is_compact && plan.resident;
  const int teams = plan::producer_teams(plan.slots);
  const int warp = warp_index() - plan::consumer_warps;
  const int own_plane = warp % plan::team_warps;
  int stage = warp / plan::team_warps;
  if (stage >= teams) return true;
  ring.advance(stage);

  bool fits = true;
  for (int tile_index = static_cast<int>(blockIdx.x);; stage += teams) {
    for (; stage >= work.stages; stage -= work.stages) tile_index += static_cast<int>(gridDim.x);
    if (tile_index >= work.tiles) return fits;
    const Tile tile = work.tile_at(tile_index);
    const auto [depth_product, step_group] = work.step_groups.divide(stage);
    const int first_step = step_group * plan.steps_per_stage;
    const int plane_index = (Split ? depth_product / 3 : depth_product) * 2 + own_plane;
    const Window<T> window = work.window_of<T>(tile, first_step);
    const Channels channels = window.template channels_of<Operand>(plane_index);
    const SharedAddress plane = ring.data() + plan::plane_lead_bytes + own_plane * plan.plane_bytes;
    // Not an assignment in a later branch: ptxas 13.0 then works out `plane` from the new value.
    const SharedAddress norms =
        is_resident
            ? ring.end() + plan.norms_offset + plane_index * chunk_elements<T> * plan::chunk_bytes
            : lead_of(plane);

    ring.await_empty();
    ptx::await_previous_kernel();  // No earlier, as the first addresses take long to work out.
    request_plane<T, Operand>(window, channels, plane);
    if (!is_resident) {
      request_norms<Operand>(prologue, channels, work.shape.in_channels, plane);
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
    if (is_resident) ring.await_prepared();

    if constexpr (is_compact) {
      fits &= finish_compact_plane(window, prologue, channels, plane, norms);
    } else {
      finish_plane<T, Split>(window, prologue, channels, first_operand_part(depth_product % 3),
                             plane, norms);
    }
    ring.mark_full();
    ring.advance(teams);
  }
}

}  // namespace atrous::cuda
