// What the convolution kernel's consumers do before their first tile.
#pragma once

#include "cuda/conv/shared_memory.cuh"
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
__device__ void pack_in_block(const Preparation& work, int first, PackedWeights packed) {
  if constexpr (Transposed) {
    if (work.shape.has_plain_weights) return transpose_weights<T, Form::folded>(work, packed);
  }
#pragma unroll 1
  for (; first < work.pack.items; first += consumer_threads) {
    if (const int item = first + lane_index(); item < work.pack.items) {
      pack_item<T, Form::split, Transposed>(work.shape, work.plan, work.pack, item,
                                            Ring::pointer<Words>(packed.start));
    }
  }
}

/// A block makes its own norms and packed weights, while the producers wait for their first x.
template <class T, class Form, bool Transposed>
__device__ void prepare_in_block(const Preparation& work, const Ring& ring) {
  auto* norms = Ring::pointer<ChannelNorm>(resident_norms(ring, work.plan).start);
  // By whole warps: a loop that ptxas takes to diverge costs the whole kernel its uniform
  // registers, and about 10% of its speed. WARPSYNC in the consumers' machine code is the sign.
  int first = 32 * warp_index();
#pragma unroll 1
  for (; first < work.norm_items; first += consumer_threads) {
    const int item = first + lane_index();
    norms[item >> work.norm_lane_bits] = prepare_norm(work, item, blockIdx.x == 0);
  }
  ring.mark_prepared();
  pack_in_block<T, Form, Transposed>(work, first - work.norm_items,
                                     resident_weights(ring, work.plan));
  ptx::fence_async_proxy();
  ptx::sync_threads(consumers_barrier, consumer_threads);
}

/// Prefetches while the previous kernel ends, waits for it, and prepares if the plan says so.
template <class Arch, class T, class Operand, class Form, class Finisher>
__device__ __forceinline__ void start_consumer(const Finisher& finisher, const ConvWork& work,
                                               const Ring& ring) {
  const bool is_self_prepared =
      std::is_same_v<T, Operand> && !Form::swapped && work.plan.self_prepared;
  if (is_self_prepared && static_cast<int>(blockIdx.x) < work.prefetching_blocks)
    prefetch_parameters(work, static_cast<int>(blockIdx.x * consumer_threads + threadIdx.x));
  if constexpr (Arch::is_hopper && !Finisher::is_gradient) {
    if (blockIdx.x == 0)
      prefetch_array(finisher.bias, work.shape.out_channels, static_cast<int>(threadIdx.x));
  }
  if (Arch::is_hopper && is_self_prepared) prefetch_first_stages<T>(work);
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  if (is_self_prepared)
    prepare_in_block<T, Form, transposes_weights<Arch, T, Finisher>>(work, ring);
}

}  // namespace atrous::cuda
