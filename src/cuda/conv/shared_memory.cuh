// Where the convolution kernel's tiles lie. plan::lay_out_shared_memory gives their sizes.
//
//   barriers | slots | a result buffer for each consumer warp | norms | weights
//   slot:      plane | plane | weights
//
// The last two follow the buffers only if the plan keeps them, and slots then hold no weights.
#pragma once

#include "cuda/conv/work.cuh"
#include "cuda/core/ring.cuh"
#include "cuda/core/tiles.cuh"

namespace atrous::cuda {

__device__ inline Plane slot_plane(const Ring& ring, const plan::ConvPlan& plan, int index) {
  return Plane::behind_lead(ring.data()).moved_by(index * plan.plane_bytes);
}

__device__ inline PackedWeights slot_weights(const Ring& ring, const plan::ConvPlan& plan) {
  return {ring.data() + plan.weights_offset};
}

__device__ inline SharedAddress result_buffer_of(const Ring& ring, const plan::ConvPlan& plan,
                                                 int warp) {
  return ring.end() + warp * plan.buffer_bytes;
}

__device__ inline NormTable resident_norms(const Ring& ring, const plan::ConvPlan& plan) {
  return {ring.end() + plan.norms_offset};
}

__device__ inline PackedWeights resident_weights(const Ring& ring, const plan::ConvPlan& plan) {
  return {ring.end() + plan.weights_offset};
}

/// A stage's weights: in its slot, or from `first_chunk` on among the resident ones.
__device__ inline PackedWeights stage_weights(const Ring& ring, const plan::ConvPlan& plan,
                                              int first_chunk) {
  return {(plan.resident ? ring.end() + first_chunk * plan::chunk_bytes : ring.data()) +
          plan.weights_offset};
}

template <class Arch>
__device__ void request_weights(const ConvWork& work, const Ring& ring, int channel_tile,
                                int depth_product, int first_step) {
  const plan::ConvPlan& plan = work.plan;
  const int slab = channel_tile * plan.depth_steps * work.shape.products + depth_product;
  const int first_chunk = plan::first_packed_chunk(plan, slab, first_step, 0);
  Arch::request_packed(stage_weights(ring, plan, first_chunk).start,
                       work.packed_weights + first_chunk,
                       work.steps_from(first_step) * plan.step_weight_bytes, ring.full_barrier());
}

}  // namespace atrous::cuda
