// The weight gradient's partial sums. Producer warps stage the recomputed activation and dy into a
// ring; consumer warps multiply them over positions. See plan/weight_gradient_plan.hpp.
#pragma once

#include "cuda/core/launch.cuh"
#include "cuda/weight_gradient/consumer.cuh"
#include "cuda/weight_gradient/producer.cuh"

namespace atrous::cuda {

template <class Arch, class T, int Columns, int Fragments, bool Split>
__global__ void __launch_bounds__(ring_threads, 1)
    weight_gradient_kernel(const __grid_constant__ WeightGradientParams params) {
  const Ring ring(params.plan.slots, params.plan.slot_bytes);
  ring.initialize(plan::producer_warps);
  ptx::await_previous_kernel();
  const int warp = warp_index();
  if (warp < plan::consumer_warps) {
    Arch::template become_consumer<184>();
    consume_gradient_stages<Arch, T, Columns, Fragments, Split>(params, ring, warp);
  } else {
    Arch::template become_producer<184>();
    if constexpr (!Split) {
      if (params.plan.prestaged)
        return copy_prestaged_stages<Arch, T>(params, ring, warp - plan::consumer_warps);
    }
    produce_gradient_stages<T, Split>(params, ring, warp - plan::consumer_warps);
  }
}

template <class Arch, class T, bool Split, std::size_t Index = 0>
void launch_gradient_tile(const WeightGradientParams& params, const Context& context) {
  constexpr auto tiles = plan::gradient_tiles<Arch::is_hopper, Split>();
  constexpr plan::WarpTile tile = tiles[Index];
  const plan::WeightGradientPlan& plan = params.plan;
  if constexpr (Index + 1 < tiles.size()) {
    if (plan.tile.columns != tile.columns || plan.tile.fragments != tile.fragments) {
      return launch_gradient_tile<Arch, T, Split, Index + 1>(params, context);
    }
  }
  launch<Arch, weight_gradient_kernel<Arch, T, tile.columns, tile.fragments, Split>>(
      {plan.patches * plan.splits, ring_threads, plan.shared_bytes}, context, params);
}

template <class Arch, class T>
void launch_weight_gradient(const WeightGradientParams& params, const Context& context) {
  if constexpr (std::is_same_v<T, float>) {
    if (params.shape.products > 1) {
      return launch_gradient_tile<Arch, T, true>(params, context);
    }
  }
  launch_gradient_tile<Arch, T, false>(params, context);
}

}  // namespace atrous::cuda
