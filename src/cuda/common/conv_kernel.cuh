// The fused convolution: one persistent block to a multiprocessor. Producer warps stage x and the
// weights into a ring; consumer warps multiply them, weights as rows and positions as columns, and
// finish the results. `Arch` supplies the matrix instructions. See plan/conv_plan.hpp.
#pragma once

#include "cuda/common/conv_consumer.cuh"
#include "cuda/common/conv_producer.cuh"
#include "cuda/common/launch.cuh"

namespace atrous::cuda {

template <class Arch, class T, int Columns, bool Split, bool Folded, class Finisher>
__global__ void __launch_bounds__(ring_threads, 1)
    conv_kernel(const __grid_constant__ ConvParams<Finisher> params) {
  const plan::ConvPlan& plan = params.work.plan;
  const Ring ring(plan.slots, plan.slot_bytes);
  ring.initialize(plan::team_size(plan.slots));
  const int warp = warp_index();
  // A gradient has two sides to load, and its producers no norm to apply.
  constexpr int consumer_registers = Finisher::is_gradient ? 208 : 200;
  if (warp >= plan::consumer_warps) {
    Arch::template become_producer<consumer_registers>();
    return produce_conv_stages<Arch, T, Split>(
        params.work, Finisher::is_gradient ? Prologue{} : params.work.prologue, ring,
        warp - plan::consumer_warps);
  }
  Arch::template become_consumer<consumer_registers>();
  if constexpr (Columns >= 128 && !Split && !Finisher::is_gradient) {
    if (params.alignment.route == Route::aligned) {
      return consume_conv_stages<Arch, T, Columns, Split, Folded, Route::aligned>(params, ring,
                                                                                  warp);
    }
    if (params.alignment.route == Route::ragged) {
      return consume_conv_stages<Arch, T, Columns, Split, Folded, Route::ragged>(params, ring,
                                                                                 warp);
    }
  }
  consume_conv_stages<Arch, T, Columns, Split, Folded, Route::general>(params, ring, warp);
}

/// Must directly follow `launch_prepare`, and that kernel must not write the input.
template <class Arch, class T, class Finisher>
void launch_conv(const ConvOperands& operands, const Finisher& finisher,
                 const plan::Machine& machine, const Context& context) {
  const plan::ConvPlan& plan = operands.plan;
  const Grid grid{std::min<std::int64_t>(plan.tiles, machine.multiprocessors), ring_threads,
                  plan.shared_bytes};
  const ConvParams<Finisher> params{ConvWork(operands), finisher,
                                    Alignment::of<T>(finisher, operands.shape.out_length)};
  const auto launch_width = [&]<int Columns, bool Split>() {
    if constexpr (Arch::is_hopper && !Split) {
      if (plan.folded) {
        return launch<Arch, conv_kernel<Arch, T, Columns, Split, true, Finisher>>(grid, context,
                                                                                  params);
      }
    }
    launch<Arch, conv_kernel<Arch, T, Columns, Split, false, Finisher>>(grid, context, params);
  };
  constexpr int widest = Arch::is_hopper ? 256 : 64;
  if constexpr (std::is_same_v<T, float>) {
    if (operands.shape.products > 1) return launch_width.template operator()<widest / 2, true>();
  }
  if constexpr (Arch::is_hopper) {
    if (plan.columns == 64) return launch_width.template operator()<64, false>();
    if (plan.columns == 128) return launch_width.template operator()<128, false>();
  }
  launch_width.template operator()<widest, false>();
}

}  // namespace atrous::cuda
