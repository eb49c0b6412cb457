#pragma once

#include "cpu/convolution.hpp"
#include "cpu/statistics.hpp"
#include "kernels.hpp"

namespace atrous::cpu {

/// dx, dgamma and dbeta. The convolution's epilogue applies `pre`'s mask and sums for the norm.
class InputGradient {
 public:
  InputGradient(const ConvJob& job, const Problem& problem, const ConvGradientArgs& args,
                WorkspaceCarver& carver);

  void run(const Context& context) const;

 private:
  void finish_norm(const Context& context) const;

  const Microkernels& micro_;
  const Problem& problem_;
  const ConvGradientArgs& args_;
  bool finishes_dx_;  // Batch statistics have a gradient of their own.
  bool sums_for_norm_;
  bool wanted_;
  Convolution convolution_;
  float* workspace_;
  PartialSums partial_sums_;
  float* mean_gradients_;
};

void add_statistics_gradient(const Microkernels& micro, const Problem& problem,
                             const StatisticsGradientArgs& args, const Context& context);

}  // namespace atrous::cpu
