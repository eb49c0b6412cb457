#include "cpu/convolution.hpp"

namespace atrous::cpu {
namespace {

Convolution::Form choose_form(const ConvJob& job) {
  if (DotForm::is_faster(job)) return DotForm(job);
  if (job.shape.has_phases()) return DirectForm(job);
  if (const auto plan = plan_spectral_form(job)) return SpectralForm(job, *plan);
  return DirectForm(job);
}

}  // namespace

Convolution::Convolution(const ConvJob& job) : form_(choose_form(job)) {}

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
