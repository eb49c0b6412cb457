#pragma once

#include <optional>
#include <span>

#include "kernels.hpp"
#include "layer_links.hpp"
#include "plan/conv_plan.hpp"

namespace atrous {

/// How one launch of the layer kernel wants its weights.
struct LayerPacking {
  plan::ConvShape shape;
  plan::ConvPlan plan;
  plan::PlaneOrder order;
  Array weight;
  DataType type;  ///< Of the operands.
  void* packed = nullptr;

  [[nodiscard]] std::size_t bytes() const {
    return plan::packed_chunks(shape, plan) * plan::chunk_bytes;
  }
  /// Within a call, the rest of the plan follows from the shape.
  [[nodiscard]] bool gives_same_as(const LayerPacking& other) const {
    return shape == other.shape && plan.channel_step == other.plan.channel_step &&
           order == other.order && weight.data == other.weight.data;
  }
};

/// The GPU's layer kernels, for a pass that links its layers. The workspaces are those of Kernels.
class LinkedKernels {
 public:
  virtual ~LinkedKernels() = default;

  /// Of ForwardLinks::y, or 0 if this call can't measure its result.
  [[nodiscard]] virtual int measured_parts(const Problem& problem, const ForwardArgs& args,
                                           const Context& context) const = 0;
  /// Means, then variances, of the problem's x.
  virtual void batch_moments(const Problem& problem, MeasuredSums x, double* moments,
                             const Context& context) const = 0;

  /// Both are empty unless the call has a launch that only packs.
  [[nodiscard]] virtual std::optional<LayerPacking> packing(const Problem& problem,
                                                            const ForwardArgs& args,
                                                            const Context& context) const = 0;
  [[nodiscard]] virtual std::optional<LayerPacking> packing(const Problem& problem,
                                                            const ConvGradientArgs& args,
                                                            const Context& context) const = 0;
  /// All have the same type and precision.
  virtual void pack(std::span<const LayerPacking> packings, const Context& context) const = 0;

  virtual void forward(const Problem& problem, const ForwardArgs& args, const ForwardLinks& links,
                       const Context& context) const = 0;
};

}  // namespace atrous
