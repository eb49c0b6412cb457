// The fused convolution: one persistent block to a multiprocessor. Producer warps stage x and the
// weights into a ring; consumer warps multiply them, weights as rows and positions as columns
// unless the plan is swapped, and finish the results. `Arch` supplies the matrix instructions. See
// plan/conv_plan.hpp.
#pragma once

#include "cuda/conv/consumer.cuh"
#include "cuda/conv/producer.cuh"
#include "cuda/conv/swapped_consumer.cuh"
#include "cuda/weights/transpose.cuh"

namespace atrous::cuda {

/// Starts the first stages' input on its way to the L2 cache, while earlier kernels still run.
template <class T>
__device__ void prefetch_first_stages(const ConvWork& work) {
  if (work.tiles == 0) return;
  const Window<T> window =
      work.window_of<T>(work.tile_at(work.first_tile()), 0, 0, work.plan.window_rows);
#pragma unroll 1
  for (int channel = warp_index(); channel < work.ring_channels; channel += plan::consumer_warps)
    window.prefetch(channel);
}

/// `first` is this warp's first item, if they are packed one to a thread.
template <class T, class Form, bool Transposed>
__device__ void pack_in_block(const Preparation& work, int first, SharedAddress packed) {
  if constexpr (Transposed) {
    if (work.shape.has_plain_weights) return transpose_weights<T, Form::folded>(work, packed);
  }
#pragma unroll 1
  for (; first < work.pack.items; first += consumer_threads) {
    if (const int item = first + lane_index(); item < work.pack.items) {
      pack_item<T, Form::split, Transposed>(work.shape, work.plan, work.pack, item,
                                            Ring::pointer<Words>(packed));
    }
  }
}

/// A block makes its own norms and packed weights, while the producers wait for their first x.
template <class T, class Form, bool Transposed>
__device__ void prepare_in_block(const Preparation& work, const Ring& ring) {
  auto* norms = Ring::pointer<ChannelNorm>(ring.end() + work.plan.norms_offset);
  // By whole warps: a loop that ptxas takes to diverge costs the kernel its uniform registers.
  int first = 32 * warp_index();
#pragma unroll 1
  for (; first < work.norm_items; first += consumer_threads) {
    const int item = first + lane_index();
    norms[item >> work.norm_lane_bits] = prepare_norm(work, item, blockIdx.x == 0);
  }
  ring.mark_prepared();
  pack_in_block<T, Form, Transposed>(work, first - work.norm_items,
                                     ring.end() + work.plan.weights_offset);
  ptx::fence_async_proxy();
  ptx::sync_threads(1, consumer_threads);
}

template <class Arch, class T, class Operand, class Form, Route Way, class Finisher>
__device__ __forceinline__ bool consume_stages(const ConvParams<Finisher>& params,
                                               const ConvWork& work, const Ring& ring) {
  if constexpr (Form::swapped) {
    consume_swapped_stages<Arch, T, Way>(params, work, ring);
    return true;
  } else {
    return consume_conv_stages<Arch, T, Operand, Form, Way>(params, work, ring);
  }
}

template <class Arch, class T, class Operand, class Form, class Finisher>
__device__ __forceinline__ bool start_and_consume(const ConvParams<Finisher>& params,
                                                  const ConvWork& work, const Ring& ring) {
  const bool is_self_prepared =
      std::is_same_v<T, Operand> && !Form::swapped && work.plan.self_prepared;
  if (is_self_prepared && static_cast<int>(blockIdx.x) < work.prefetching_blocks)
    prefetch_parameters(work, static_cast<int>(blockIdx.x * consumer_threads + threadIdx.x));
  if constexpr (Arch::is_hopper && !Finisher::is_gradient) {
    if (blockIdx.x == 0)
      prefetch_array(params.finisher.bias, work.shape.out_channels, static_cast<int>(threadIdx.x));
  }
  if (Arch::is_hopper && is_self_prepared) prefetch_first_stages<T>(work);
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  if (is_self_prepared)
    prepare_in_block<T, Form, transposes_weights<Arch, T, Finisher>>(work, ring);
  if constexpr (!Form::split) {
    if (params.alignment.is_plain) [[likely]] {
      if (!params.alignment.is_ragged) [[likely]]
        return consume_stages<Arch, T, Operand, Form, Route::aligned>(params, work, ring);
      if constexpr (Arch::is_hopper)
        return consume_stages<Arch, T, Operand, Form, Route::ragged>(params, work, ring);
    }
  }
  return consume_stages<Arch, T, Operand, Form, Route::general>(params, work, ring);
}

template <class Arch, class T, class Form, class Finisher>
inline constexpr bool can_compact =
    Arch::is_hopper && std::is_same_v<T, float> && !Form::split && !Finisher::is_gradient &&
    Form::columns >= plan::min_compact_columns;

/// Plays a warp's role on all the block's tiles: with compact operands if they are planned, and
/// with `T` if they are not, or did not fit.
template <class T, class Form, bool CanCompact, class Params, class Role>
__device__ __forceinline__ void play(const Params& params, Role role) {
  if constexpr (CanCompact) {
    if (params.work.plan.compact) {
      const Ring ring(params.work.plan.slots, params.work.plan.slot_bytes);
      ring.initialize(plan::team_warps);
      if (ring.conclude(role(__half{}, params.work, ring))) return;
    }
  }
  const Ring ring(params.fallback.plan.slots, params.fallback.plan.slot_bytes);
  ring.initialize(plan::team_warps, Form::stage_readers);
  role(T{}, params.fallback, ring);
}

template <class Arch, class T, class Form, class Finisher>
__global__ void __launch_bounds__(ring_threads, 1)
    conv_kernel(const __grid_constant__ ConvParams<Finisher> params) {
  constexpr bool compacts = can_compact<Arch, T, Form, Finisher>;
  // A gradient has two sides to load, and its producers no norm to apply.
  constexpr int consumer_registers =
      200 + (Finisher::is_gradient ? 8 : 0) + (Form::columns == 256 ? 8 : 0);
  const auto produce = []<class Operand>(Operand, const ConvWork& work,
                                         const Ring& ring) __attribute__((always_inline)) {
    return produce_conv_stages<Arch, T, Operand, Form, Finisher::is_gradient>(work, ring);
  };
  const auto consume = [&params]<class Operand>(Operand, const ConvWork& work, const Ring& ring)
                           __attribute__((always_inline)) {
                             return start_and_consume<Arch, T, Operand, Form>(params, work, ring);
                           };
  // Only a kernel's first 128 KB are fetched ahead. With this test ptxas puts the producers first.
  if ((warp_index() & plan::consumer_warps) != 0) {
    Arch::template become_producer<consumer_registers>();
    play<T, Form, compacts>(params, produce);
  } else {
    Arch::template become_consumer<consumer_registers>();
    Arch::begin_turns(warp_index());
    play<T, Form, compacts>(params, consume);
  }
}

}  // namespace atrous::cuda
