#include "cpu/convolution.hpp"

namespace atrous::cpu {
namespace {

Convolution::Form choose_form(const ConvJob& job) {
  if (DotForm::is_faster(job)) return DotForm(job);
  if (job.shape.phases > 1) return DirectForm(job);
  if (const auto plan = plan_spectral_form(job)) return SpectralForm(job, *plan);
  return DirectForm(job);
}

}  // namespace

Convolution::Convolution(const ConvJob& job) : form_(choose_form(job)) {}

Convolution Convolution::forward(const Microkernels& micro, const Problem& problem, Signal x,
                                 const ChannelNorm* norm) {
  const ConvShape shape{problem.batch, problem.in_channels, problem.out_channels,
                        problem.output_length(), false};
  return Convolution({micro, forward_input(problem, x, norm), shape});
}

Convolution Convolution::input_gradient(const Microkernels& micro, const Problem& problem,
                                        Signal dy) {
  const ConvInput input{
      .signal = dy,
      .type = problem.type,
      .length = problem.output_length(),
      .kernel_size = problem.kernel_size,
      .dilation = problem.dilation,
      .pad_left = (problem.kernel_size - 1) * problem.dilation - problem.pad_left};
  const ConvShape shape{problem.batch, problem.out_channels, problem.in_channels, problem.length,
                        true};
  return Convolution({micro, input, shape});
}

int64_t Convolution::tile_count() const {
  return std::visit([](const auto& form) { return form.tile_count(); }, form_);
}

int64_t Convolution::workspace_floats() const {
  return std::visit([](const auto& form) { return form.workspace_floats(); }, form_);
}

void Convolution::run(Array weight, float* workspace, const Epilogue& epilogue,
                      const Context& context) const {
  if (tile_count() == 0) return;
  std::visit([&](const auto& form) { form.run(weight, workspace, epilogue, context); }, form_);
}

}  // namespace atrous::cpu
