// Operators without tensors: what this build and this machine offer, and what ran last.
// Also the private way to force a GPU plan: see plan/steering.hpp.
#include <torch/csrc/stable/library.h>

#include <string>
#include <vector>

#include "call.hpp"
#include "cpu/fma_peak.hpp"
#include "cuda_obstacle.hpp"
#include "plan/steering.hpp"

namespace atrous::binding {
namespace {

/// A negative index means the CPU.
std::vector<std::int64_t> list_backends(std::int64_t cuda_index) {
  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  if (cuda_index >= 0) guard.emplace(static_cast<std::int32_t>(cuda_index));
  std::vector<std::int64_t> backends;
  for (const Backend backend : available_backends(guard ? Device::cuda : Device::cpu)) {
    backends.push_back(static_cast<std::int64_t>(backend));
  }
  return backends;
}

std::string backend_name(std::int64_t backend) {
  return std::string(name_of(static_cast<Backend>(backend)));
}

double cpu_fma_flops() {
  const Call call({.type = aoti_torch_device_type_cpu()}, {});
  return cpu::measure_fma_flops(call.context());
}

void steer_plans(const std::string& forward, const std::string& input_gradient,
                 const std::string& weight_gradient, std::int64_t multiprocessors) {
  if (multiprocessors < 0 || multiprocessors > 4096)
    refuse("multiprocessors must be 0 to 4096, but is ", multiprocessors);
  plan::steer({{forward, input_gradient, weight_gradient}, static_cast<int>(multiprocessors)});
}

plan::Planned kernel_named(const std::string& name) {
  if (name == "forward") return plan::Planned::forward;
  if (name == "input_gradient") return plan::Planned::input_gradient;
  if (name != "weight_gradient")
    refuse("the planned kernels are forward, input_gradient and weight_gradient, not ", name);
  return plan::Planned::weight_gradient;
}

std::string chosen_plan(const std::string& kernel) {
  return plan::last_decision(kernel_named(kernel)).chosen;
}

/// One to a line.
std::string offered_plans(const std::string& kernel) {
  std::string lines;
  for (const std::string& words : plan::offered_plans(kernel_named(kernel))) lines += words + '\n';
  return lines;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(atrous, library) {
  library.def("_list_backends(int cuda_index) -> int[]");
  library.def("_backend_name(int backend) -> str");
  library.def("_last_backend() -> int");
  library.def("_set_last_backend(int backend) -> ()");
  library.def("_cuda_version() -> str");
  library.def("_cuda_obstacle() -> str");
  library.def("_cpu_fma_flops() -> float");
  library.def(
      "_steer_plans(str forward, str input_gradient, str weight_gradient, int multiprocessors) -> "
      "()");
  library.def("_stop_steering() -> ()");
  library.def("_chosen_plan(str kernel) -> str");
  library.def("_offered_plans(str kernel) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(atrous, CompositeExplicitAutograd, library) {
  library.impl("_list_backends", TORCH_BOX(&list_backends));
  library.impl("_backend_name", TORCH_BOX(&backend_name));
  library.impl("_last_backend", TORCH_BOX(&last_backend));
  library.impl("_set_last_backend", TORCH_BOX(&set_last_backend));
  library.impl("_cuda_version", TORCH_BOX(&cuda_version));
  library.impl("_cuda_obstacle", TORCH_BOX(&cuda_obstacle));
  library.impl("_cpu_fma_flops", TORCH_BOX(&cpu_fma_flops));
  library.impl("_steer_plans", TORCH_BOX(&steer_plans));
  library.impl("_stop_steering", TORCH_BOX(&plan::stop_steering));
  library.impl("_chosen_plan", TORCH_BOX(&chosen_plan));
  library.impl("_offered_plans", TORCH_BOX(&offered_plans));
}

}  // namespace atrous::binding
