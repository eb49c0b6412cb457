// The fused convolution: one persistent block to a multiprocessor. Producer warps stage x and the
// weights into a ring; consumer warps multiply them, weights as rows and positions as columns, and
// finish the results. `Arch` supplies the matrix instructions. See plan/conv_plan.hpp.
#pragma once

#include "cuda/common/conv_consumer.cuh"
#include "cuda/common/conv_producer.cuh"
#include "cuda/common/launch.cuh"

namespace atrous::cuda {

/// Starts the first stages' input on its way to the L2 cache, while earlier kernels still run.
template <class T>
__device__ void prefetch_first_stages(const ConvWork& work, int warp) {
  if (static_cast<int>(blockIdx.x) >= work.tiles) return;
  const Window<T> window = work.window_of<T>(work.tile_at(static_cast<int>(blockIdx.x)), 0);
  const int channels =
      min(work.shape.in_channels, work.plan.slots * plan::depth_channels(element_bytes<T>));
#pragma unroll 1
  for (int channel = warp; channel < channels; channel += plan::consumer_warps)
    window.prefetch(channel);
}

/// A block makes its own norms and packed weights, while the producers wait for their first x.
template <class T, bool Split>
__device__ void prepare_resident(const Preparation& work, const Ring& ring, int warp) {
  auto* norms = Ring::pointer<ChannelNorm>(ring.end() + work.plan.norms_offset);
  auto* weights = Ring::pointer<Words>(ring.end() + work.plan.weights_offset);
  // By whole warps: a loop that ptxas takes to diverge costs the kernel its uniform registers.
  int first = 32 * warp;
#pragma unroll 1
  for (; first < work.norm_items; first += consumer_threads) {
    const int item = first + lane_index();
    norms[item / work.norm_lanes] = prepare_norm(work, item, blockIdx.x == 0);
  }
  ring.mark_prepared();
#pragma unroll 1
  for (first -= work.norm_items; first < work.pack.items; first += consumer_threads) {
    const int item = first + lane_index();
    if (item < work.pack.items)
      pack_item<T, Split>(work.shape, work.plan, work.pack, item, weights);
  }
  ptx::fence_async_proxy();
  ptx::sync_threads(1, consumer_threads);
}

template <class Arch, class T, class Form, class Finisher>
__global__ void __launch_bounds__(ring_threads, 1)
    conv_kernel(const __grid_constant__ ConvParams<Finisher> params) {
  const ConvWork& work = params.work;
  const Ring ring(work.plan.slots, work.plan.slot_bytes);
  ring.initialize(plan::team_warps);
  const int warp = warp_index();
  // A gradient has two sides to load, and its producers no norm to apply.
  constexpr int consumer_registers = Finisher::is_gradient ? 208 : 200;
  if (warp >= plan::consumer_warps) {
    Arch::template become_producer<consumer_registers>();
    const Prologue prologue =
        Finisher::is_gradient ? Prologue{} : Prologue{work.norm.table, work.slope};
    return produce_conv_stages<Arch, T, Form::split>(work, prologue, ring,
                                                     warp - plan::consumer_warps);
  }
  Arch::template become_consumer<consumer_registers>();

  if (work.plan.resident)
    prefetch_parameters(work, static_cast<int>(blockIdx.x * consumer_threads + threadIdx.x));
  if constexpr (Arch::is_hopper) prefetch_first_stages<T>(work, warp);
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  if (work.plan.resident) prepare_resident<T, Form::split>(work, ring, warp);
  if constexpr (Arch::is_hopper && !Form::split) {
    if (!params.alignment.is_ragged && params.alignment.sides_match && params.finisher.is_plain()) {
      return consume_conv_stages<Arch, T, Form, true>(params, ring, warp);
    }
  }
  consume_conv_stages<Arch, T, Form, false>(params, ring, warp);
}

/// Calls `action` with the form that has a kernel for this plan.
template <class Arch, class T, class Action>
void with_conv_form(const plan::ConvShape& shape, const plan::ConvPlan& plan, Action action) {
  constexpr int widest = Arch::is_hopper ? 256 : 64;
  if constexpr (std::is_same_v<T, float>) {
    if (shape.products > 1) return action(ConvForm<widest / 2, false, true>{});
  }
  if constexpr (Arch::is_hopper) {
    const auto with_width = [&]<int Columns>() {
      if (plan.folded) return action(ConvForm<Columns, true>{});
      action(ConvForm<Columns>{});
    };
    if (plan.columns == 64) return with_width.template operator()<64>();
    if (plan.columns == 128) return with_width.template operator()<128>();
    if (plan.columns == 192) return with_width.template operator()<192>();
    with_width.template operator()<widest>();
  } else {
    action(ConvForm<widest>{});
  }
}

template <class Arch, class T, class Finisher>
void launch_conv(const ConvOperands& operands, const Finisher& finisher,
                 const plan::Machine& machine, const Context& context) {
  const plan::ConvPlan& plan = operands.plan;
  // Even an empty batch has a norm to record.
  const Grid grid{std::clamp<std::int64_t>(plan.tiles, 1, machine.multiprocessors), ring_threads,
                  plan.shared_bytes};
  ConvParams<Finisher> params{ConvWork(operands), finisher,
                              Alignment::of<T>(finisher, operands.shape.out_length)};
  params.work.plan.stashes &= params.alignment.can_stash;
  with_conv_form<Arch, T>(operands.shape, plan, [&]<class Form>(Form) {
    if (!plan.resident) launch_prepare<Arch, T, Form::split>(operands, machine, context);
    launch<Arch, conv_kernel<Arch, T, Form, Finisher>>(grid, context, params);
  });
}

}  // namespace atrous::cuda
