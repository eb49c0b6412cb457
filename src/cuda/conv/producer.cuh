// The convolution kernel's producers: they fill the ring with planes of the input, and weights.
#pragma once

#include "cuda/conv/work.cuh"
#include "cuda/core/ring.cuh"
#include "cuda/stage/compact_plane.cuh"

namespace atrous::cuda {

/// Copies a stage's packed weights into its slot, or to where they stay.
template <class Arch>
__device__ void request_weights(const ConvWork& work, const Ring& ring, int channel_tile,
                                int depth_product, int first_step) {
  const plan::ConvPlan& plan = work.plan;
  const int slab = channel_tile * plan.depth_steps * work.shape.products + depth_product;
  const int first_chunk = plan::first_packed_chunk(plan, slab, first_step, 0);
  const SharedAddress base =
      plan.resident ? ring.end() + first_chunk * plan::chunk_bytes : ring.data();
  Arch::request_packed(base + plan.weights_offset, work.packed_weights + first_chunk,
                       work.steps_from(first_step) * plan.step_weight_bytes, ring.full_barrier());
}

/// Teams of two warps, one to a plane, take stages in turn, so that their memory latencies overlap.
/// Returns whether the values fit the `Operand` type.
template <class Arch, class T, class Operand, class Form, bool IsGradient>
__device__ bool produce_conv_stages(const ConvWork& work, Ring ring) {
  constexpr bool is_compact = !std::is_same_v<T, Operand>;
  constexpr bool has_pairs = stages_pairs(IsGradient, Form::columns) && !is_compact;

  const plan::ConvPlan& plan = work.plan;
  const Prologue prologue = IsGradient ? Prologue{} : work.prologue;
  const bool is_self_prepared = !is_compact && !Form::swapped && plan.self_prepared;
  const int teams = plan::producer_teams(plan.slots);
  const int warp = warp_index() - plan::consumer_warps;
  const int own_plane = warp % plan::team_warps;
  int stage = warp / plan::team_warps;
  if (stage >= teams) return true;
  ring.advance(stage);

  bool fits = true;
  const int first_tile = work.first_tile();
  const int end_tile = work.end_tile();
  int staged_rows = 0;  // Of a plane that is filled in parts.
  for (int tile_index = first_tile;;) {
    for (; stage >= work.stages; stage -= work.stages) tile_index += work.tile_stride;
    if (tile_index >= end_tile) return fits;
    const Tile tile = work.tile_at(tile_index);
    const auto [depth_product, step_group] = work.step_groups.divide(stage);
    const int first_step = step_group * plan.steps_per_stage;
    const int plane_index = (Form::split ? depth_product / 3 : depth_product) * 2 + own_plane;
    const bool slides =
        is_compact && plan.slides && tile_index != first_tile && tile.length_tile > 0;
    const int row = slides ? plan.kept_rows : staged_rows;
    const int end_row = is_compact ? plan::end_of_part(plan, row) : plan.window_rows;
    const Window<T> window = work.window_of<T>(tile, first_step, row, end_row);
    const Channels channels =
        work.input.order.channels_of<has_pairs>(plane_index, element_bytes<Operand>);
    const SharedAddress plane = ring.data() + plan::plane_lead_bytes + own_plane * plan.plane_bytes;
    const SharedAddress part = plane + row * plan::chunk_bytes;
    // Not an assignment in a later branch: ptxas 13.0 then works out `plane` from the new value.
    const SharedAddress norms =
        is_self_prepared
            ? ring.end() + plan.norms_offset + plane_index * chunk_elements<T> * plan::chunk_bytes
            : lead_of(plane);

    ring.await_empty();
    // No earlier, as the first addresses take long to work out.
    if (is_self_prepared) await_inputs(work.norm);
    if (slides) slide_plane(plane, plan.tile_length, plan.kept_rows);
    request_plane<T, Operand>(window, channels, part);
    if (!is_self_prepared) {
      ptx::await_previous_kernel();
      request_norms<Operand>(prologue, channels, work.shape.in_channels, plane);
      if (own_plane == 0 && staged_rows == 0 && (!plan.resident || tile_index == first_tile))
        request_weights<Arch>(work, ring, tile.channel_tile, depth_product, first_step);
    }
    ptx::commit_copies();
    ptx::await_copies<0>();
    __syncwarp();
    if (is_self_prepared) ring.await_prepared();

    if constexpr (is_compact) {
      fits &= finish_compact_plane(window, prologue, channels, part, norms);
      __syncwarp();
      staged_rows = end_row < plan.window_rows ? end_row : 0;
      if (staged_rows > 0) continue;
    } else {
      finish_plane<T, Form::split>(window, prologue, channels,
                                   first_operand_part(depth_product % 3), part, norms);
    }
    ring.mark_full();
    ring.advance(teams);
    stage += teams;
  }
}

}  // namespace atrous::cuda
