#pragma once

#include <cstddef>

#include "activation.hpp"
#include "atrous/atrous.hpp"

namespace atrous {

class LinkedKernels;

/// The gradients of conv1d(pad(pre(norm(x)))) + bias. Each output is optional.
struct ConvGradientArgs {
  Signal dy{};
  Signal x{};
  Array weight{};
  const ChannelNorm* saved_norm = nullptr;
  Signal dx_addend{};  ///< Optional: another gradient of x, to be added to dx.
  MutableSignal dx{};
  MutableArray dweight{};
  MutableArray dbias{};
  MutableArray dgamma{};
  MutableArray dbeta{};
  const void* packed_weights = nullptr;  ///< Optional: see linked_kernels.hpp.

  [[nodiscard]] bool wants_statistics_gradient(const Problem& problem) const {
    return problem.norm == Norm::batch && dx.data != nullptr;
  }
  [[nodiscard]] bool wants_norm_sums(const Problem& problem) const {
    return dgamma.data != nullptr || dbeta.data != nullptr || wants_statistics_gradient(problem);
  }
};

/// What a back end implements. Arguments are already validated, but the batch may be empty.
class Kernels {
 public:
  virtual ~Kernels() = default;

  /// Also covers `batch_moments`.
  [[nodiscard]] virtual std::size_t forward_workspace_bytes(const Problem& problem,
                                                            const Context& context) const = 0;
  /// With Norm::running, no running mean and a `saved_norm`, that table is an input: this is how
  /// the backward pass repeats a forward.
  virtual void forward(const Problem& problem, const ForwardArgs& args,
                       const Context& context) const = 0;

  /// Looks only at which outputs are present.
  [[nodiscard]] virtual std::size_t conv_gradients_workspace_bytes(
      const Problem& problem, const ConvGradientArgs& args, const Context& context) const = 0;
  /// Ignores `mid` and `post`. With Norm::batch, dx includes the statistics' gradient.
  virtual void conv_gradients(const Problem& problem, const ConvGradientArgs& args,
                              const Context& context) const = 0;

  /// result = the gradient of `activation`'s input, given its `value` at one end and its output's
  /// `gradient`. All are shaped like y, and `result` may be either input.
  virtual void activation_gradient(const Problem& problem, Activation activation, ActivationEnd end,
                                   Signal value, Signal gradient, MutableSignal result,
                                   const Context& context) const = 0;

  virtual void batch_moments(const Problem& problem, Signal x, double* moments,
                             const Context& context) const = 0;
  virtual void add_statistics_gradient(const Problem& problem, const StatisticsGradientArgs& args,
                                       const Context& context) const = 0;

  /// Null if this layer runs just as it does alone.
  [[nodiscard]] virtual const LinkedKernels* linked(const Problem& /*problem*/) const {
    return nullptr;
  }
};

// Each returns null if this build or this machine cannot run `backend`.
namespace cpu {
const Kernels* find_kernels(Backend backend);
}
namespace cuda {
const Kernels* find_kernels(Backend backend);
}

}  // namespace atrous
