// The interface for a training pass that links its layers, over the kernels of one architecture.
#pragma once

#include "cuda/backward.cuh"
#include "cuda/entry_points.hpp"
#include "cuda/forward.cuh"
#include "cuda/weights/pack_layers.cuh"

namespace atrous::cuda {

template <class Arch, auto Forward>
class GpuLinkedKernels final : public LinkedKernels {
 public:
  int measured_parts(const Problem& problem, const ForwardArgs& args,
                     const Context& context) const override {
    if (!Arch::is_hopper || !problem.mid.is_identity() || !problem.post.is_identity()) return 0;
    const plan::ConvShape shape = shape_of(problem, args);
    const plan::ConvPlan plan = plan::plan_conv(shape, current_machine<Arch>(context));
    bool sides_match = false;
    with_element_type(problem.type, [&]<class T>(T) {
      sides_match = args.residual.data == nullptr || are_aligned_alike<T>(args.residual, args.y);
    });
    const std::int64_t row_parts = plan::pieces_per_row(shape, plan);
    const bool saves_traffic =
        4 * row_parts * std::int64_t{sizeof(MomentSums)} <= shape.out_length * shape.element_bytes;
    const std::int64_t parts = shape.batch * row_parts;
    const bool fits = can_measure(shape, plan) && sides_match && parts < 1 << 30;
    return fits && saves_traffic ? static_cast<int>(parts) : 0;
  }

  void batch_moments(const Problem& problem, MeasuredSums x, double* moments,
                     const Context& context) const override {
    launch_total<Arch>(problem.in_channels,
                       {x, {.count = problem.batch * problem.length}, moments, nullptr}, context);
  }

  std::optional<LayerPacking> packing(const Problem& problem, const ForwardArgs& args,
                                      const Context& context) const override {
    if (problem.norm != Norm::none) return std::nullopt;
    return packing_of(shape_of(problem, args), args, problem.type, context);
  }

  std::optional<LayerPacking> packing(const Problem& problem, const ConvGradientArgs& args,
                                      const Context& context) const override {
    ForwardArgs as_layer = args_for_dx(args);
    if (const auto layer = layer_for_dx(problem, args)) {
      return packing_of(shape_of(*layer, as_layer, true), as_layer, problem.type, context);
    }
    if (args.dx.data == nullptr && !args.wants_norm_sums(problem)) return std::nullopt;
    as_layer.y = dx_or_alike(args);
    return packing_of(plan::input_gradient_shape(problem), as_layer, problem.type, context);
  }

  void pack(std::span<const LayerPacking> packings, const Context& context) const override {
    with_element_type(packings.front().type, [&]<class T>(T) {
      if constexpr (std::is_same_v<T, float>) {
        if (packings.front().shape.products > 1)
          return pack_layers<Arch, T, true>(packings, context);
      }
      pack_layers<Arch, T, false>(packings, context);
    });
  }

  void forward(const Problem& problem, const ForwardArgs& args, const ForwardLinks& links,
               const Context& context) const override {
    if constexpr (Arch::is_hopper) {
      if (links.y.data != nullptr) return sm90::measuring_forward(problem, args, context, links);
    }
    Forward(problem, args, context, links, false);
  }

 private:
  static std::optional<LayerPacking> packing_of(const plan::ConvShape& shape,
                                                const ForwardArgs& args, DataType type,
                                                const Context& context) {
    const plan::Machine machine = current_machine<Arch>(context);
    plan::ConvPlan plan = plan::plan_conv(shape, machine);
    if (plan.self_prepared) return std::nullopt;
    plan.channel_step = plan::warp_channel_step(machine, args.y.channel_stride * size_of(type));
    const Source source = ConvWork::source_of({shape, args.x, args.weight}, plan);
    return LayerPacking{shape, plan, source.order, args.weight, type};
  }
};

}  // namespace atrous::cuda
