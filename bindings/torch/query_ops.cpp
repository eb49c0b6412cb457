// Operators without tensors: what this build and this machine offer, and what ran last.
#include <torch/csrc/stable/library.h>

#include <string>
#include <vector>

#include "call.hpp"
#include "cpu/fma_peak.hpp"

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

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(atrous, library) {
  library.def("_list_backends(int cuda_index) -> int[]");
  library.def("_backend_name(int backend) -> str");
  library.def("_last_backend() -> int");
  library.def("_set_last_backend(int backend) -> ()");
  library.def("_cuda_version() -> str");
  library.def("_cpu_fma_flops() -> float");
}

STABLE_TORCH_LIBRARY_IMPL(atrous, CompositeExplicitAutograd, library) {
  library.impl("_list_backends", TORCH_BOX(&list_backends));
  library.impl("_backend_name", TORCH_BOX(&backend_name));
  library.impl("_last_backend", TORCH_BOX(&last_backend));
  library.impl("_set_last_backend", TORCH_BOX(&set_last_backend));
  library.impl("_cuda_version", TORCH_BOX(&cuda_version));
  library.impl("_cpu_fma_flops", TORCH_BOX(&cpu_fma_flops));
}

}  // namespace atrous::binding
