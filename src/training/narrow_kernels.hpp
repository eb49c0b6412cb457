// What a back end implements to train narrow layers that start with a BatchNorm. Such a layer's
// neighbours finish its norm's work, so no pass is only for statistics or for their gradient.
#pragma once

#include "kernels.hpp"
#include "layer_links.hpp"
#include "plan/narrow_tiling.hpp"

namespace atrous::narrow {

/// What the forward pass saves of its norm.
struct Saved {
  ChannelNorm norms[channels];
  float reaches[channels];  ///< No x is further from the mean.
};

/// What the backward pass leaves for the statistics' gradient, which is not yet in dx.
struct Handover {
  float mean_gradients[2 * channels];  ///< As `add_statistics_gradient` takes them.
  float largest[channels];             ///< Of dx's finite magnitudes.
};

struct Forward {
  ForwardArgs args{};  ///< Without `saved_norm`.
  Saved* saved = nullptr;
  MeasuredSums x_sums{};  ///< If absent, x is measured first.
  MomentSums* y_sums = nullptr;
};

/// The statistics' gradient that a later layer has left out of dy.
struct Owed {
  Signal y{};  ///< Absent if nothing is owed.
  const Saved* saved = nullptr;
  const Handover* handover = nullptr;
  bool knows_largest = false;  ///< Whether nothing has been added to that layer's dx.
};

struct Backward {
  ConvGradientArgs args{};  ///< Without `saved_norm`.
  const Saved* saved = nullptr;
  Owed owed{};
  MutableSignal whole_dy{};  ///< Optional: dy with what it is owed. It may be dx's addend.
  Handover* handover = nullptr;
};

/// For problems that `takes` accepts.
class Kernels {
 public:
  virtual ~Kernels() = default;

  /// Of `y_sums`.
  [[nodiscard]] virtual int parts(const Problem& problem) const = 0;
  [[nodiscard]] virtual std::size_t workspace_bytes(const Problem& problem, Direction direction,
                                                    const Context& context) const = 0;
  virtual void forward(const Problem& problem, const Forward& job,
                       const Context& context) const = 0;
  virtual void backward(const Problem& problem, const Backward& job,
                        const Context& context) const = 0;
};

/// Null unless the back end is Hopper's, with all of its shared memory.
const Kernels* find_kernels(Backend backend, const Context& context);

}  // namespace atrous::narrow

namespace atrous::cuda::sm90 {
const narrow::Kernels& narrow_kernels();
}
