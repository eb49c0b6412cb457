// A tile holds one sample, so short rows leave most of it empty. Weaving eight samples together,
// position by position, gives the same layer on rows eight times as long, with eight times the
// dilation and pads. That costs a copy of each tensor.
#pragma once

#include "kernels.hpp"

namespace atrous::cuda {

class ShortRowKernels final : public Kernels {
 public:
  ShortRowKernels(const Kernels& inner, Backend backend) : inner_(inner), backend_(backend) {}

  [[nodiscard]] std::size_t forward_workspace_bytes(const Problem& problem,
                                                    const Context& context) const override;
  void forward(const Problem& problem, const ForwardArgs& args,
               const Context& context) const override;

  [[nodiscard]] std::size_t conv_gradients_workspace_bytes(const Problem& problem,
                                                           const ConvGradientArgs& args,
                                                           const Context& context) const override;
  void conv_gradients(const Problem& problem, const ConvGradientArgs& args,
                      const Context& context) const override;

  void activation_gradient(const Problem& problem, Activation activation, ActivationEnd end,
                           Signal value, Signal gradient, MutableSignal result,
                           const Context& context) const override {
    inner_.activation_gradient(problem, activation, end, value, gradient, result, context);
  }
  void batch_moments(const Problem& problem, Signal x, double* moments,
                     const Context& context) const override {
    inner_.batch_moments(problem, x, moments, context);
  }
  void add_statistics_gradient(const Problem& problem, const StatisticsGradientArgs& args,
                               const Context& context) const override {
    inner_.add_statistics_gradient(problem, args, context);
  }

  [[nodiscard]] const LinkedKernels* linked(const Problem& problem) const override;

 private:
  const Kernels& inner_;
  Backend backend_;
};

}  // namespace atrous::cuda
