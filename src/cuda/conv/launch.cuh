// Launches the convolution kernel that suits a plan, after any preparation that it needs.
#pragma once

#include "cuda/conv/kernel.cuh"
#include "cuda/core/launch.cuh"
#include "cuda/weights/prepare_compact.cuh"

namespace atrous::cuda {

/// Calls `action` with the form that has a kernel for this plan.
template <class Arch, class T, class Finisher, class Action>
void with_conv_form(const plan::ConvShape& shape, const plan::ConvPlan& plan, Action action) {
  constexpr int widest = Arch::is_hopper ? 256 : 64;
  if constexpr (std::is_same_v<T, float> && !is_measuring<Finisher>) {
    if (shape.products > 1) return action(ConvForm<widest / 2, false, true>{});
  }
  if constexpr (transposes_weights<Arch, T, Finisher> && !is_measuring<Finisher>) {
    if (plan.swapped) return action(SwappedForm{});
  }
  if constexpr (Arch::is_hopper) {
    const auto with_width = [&]<int Columns>() {
      if constexpr (!is_measuring<Finisher> || can_measure(element_bytes<T>, Columns, true)) {
        if (plan.folded) return action(ConvForm<Columns, true>{});
      }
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
void launch_conv(const ConvOperands& operands, plan::ConvPlan plan, const Finisher& finisher,
                 const plan::Machine& machine, const Context& context) {
  const plan::ConvShape& shape = operands.shape;
  const Alignment alignment = Alignment::of<T>(finisher, shape.out_length);
  if (plan.stashes && !alignment.can_stash) {
    plan.buffering = plan::Buffering::whole;
    plan.stashes = false;
  }
  plan.channel_step =
      plan::warp_channel_step(machine, finisher.output.channel_stride * element_bytes<T>);
  const ConvWork work(operands, plan);
  const ConvParams<Finisher> params{
      work,
      plan.compact ? ConvWork(operands, plan::native_plan(shape, machine, plan)) : work,
      finisher,
      alignment,
      {finisher, plan.channel_step, element_bytes<T>}};
  const Grid grid{plan.blocks, ring_threads,
                  std::max(plan.shared_bytes, params.native.plan.shared_bytes)};
  with_conv_form<Arch, T, Finisher>(shape, plan, [&]<class Form>(Form) {
    if constexpr (can_compact<Arch, T, Form, Finisher>) {
      if (plan.compact)
        launch_prepare_compact<Arch>({work, params.native, operands.compact.output_units}, machine,
                                     context);
    }
    if (!plan.self_prepared && !plan.compact && operands.packed_ahead == nullptr)
      launch_prepare<Arch, T, Form::split, transposes_weights<Arch, T, Finisher>>(work, machine,
                                                                                  context);
    launch<Arch, conv_kernel<Arch, T, Form, Finisher>>(grid, context, params);
  });
}

}  // namespace atrous::cuda
