#include "cpu/conv_job.hpp"

namespace atrous::cpu {
namespace {

ConvShape::Gaps gaps_of(const pass::Derivation& source) {
  if (source.phases == source.period) return {};
  return {source.first_phase, source.period - source.phases,
          source.kernel_size - source.taps * source.phases};
}

}  // namespace

pass::Derivation plain_source(const Problem& problem, Array weight, Array bias) {
  return {.source = weight,
          .source_bias = bias,
          .in_channels = problem.in_channels,
          .out_channels = problem.out_channels};
}

ConvJob forward_job(const Microkernels& micro, const Problem& problem,
                    const pass::Derivation& source, Signal x, const ChannelNorm* norm) {
  const ConvShape shape{problem.batch,           source.in_channels,   source.out_channels,
                        problem.output_length(), source.is_transposed, source.phases,
                        gaps_of(source)};
  return {micro, forward_input(problem, x, norm), shape};
}

ConvJob input_gradient_job(const Microkernels& micro, const Problem& problem,
                           const pass::Derivation& source, Signal dy) {
  const ConvInput input{
      .signal = dy,
      .type = problem.type,
      .length = problem.output_length(),
      .kernel_size = problem.kernel_size,
      .dilation = problem.dilation,
      .pad_left = (problem.kernel_size - 1) * problem.dilation - problem.pad_left};
  const ConvShape shape{problem.batch,  source.out_channels,   source.in_channels,
                        problem.length, !source.is_transposed, source.phases,
                        gaps_of(source)};
  return {micro, input, shape};
}

}  // namespace atrous::cpu
