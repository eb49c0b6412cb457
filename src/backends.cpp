#include "backends.hpp"

#include <array>
#include <string>

#include "cuda_obstacle.hpp"

namespace atrous {
namespace {

struct BackendEntry {
  Backend backend;
  Device device;
  std::string_view name;
};

constexpr std::array<BackendEntry, 5> fastest_first{{
    {Backend::cuda_wgmma, Device::cuda, "cuda_wgmma"},
    {Backend::cuda_mma, Device::cuda, "cuda_mma"},
    {Backend::cpu_avx512, Device::cpu, "cpu_avx512"},
    {Backend::cpu_avx2, Device::cpu, "cpu_avx2"},
    {Backend::cpu_portable, Device::cpu, "cpu_portable"},
}};

const Kernels* find_kernels(const BackendEntry& entry) {
  if (entry.device == Device::cpu) return cpu::find_kernels(entry.backend);
#ifdef ATROUS_CUDA_VERSION
  return cuda::find_kernels(entry.backend);
#else
  return nullptr;
#endif
}

std::string why_unavailable(const Context& context) {
  const bool on_gpu = context.device == Device::cuda;
  if (on_gpu && cuda_version().empty()) {
    return "this build of atrous has no CUDA kernels: " + cuda_obstacle() +
           ". With the CUDA toolkit's nvcc on PATH, "
           "repeat the install command with `pip install --force-reinstall --no-deps "
           "--no-cache-dir`, or configure CMake with -DATROUS_CUDA=ON";
  }
  if (on_gpu && !cuda_obstacle().empty()) return cuda_obstacle();
  if (context.backend == Backend::automatic) {
    return "atrous needs a working GPU of compute capability 8.0 or later";
  }
  return "the back end " + std::string(name_of(context.backend)) + " cannot run on this " +
         (on_gpu ? "GPU" : "CPU");
}

struct Selection {
  Backend backend;
  const Kernels* kernels;
};

Selection select(const Context& context) {
  for (const BackendEntry& entry : fastest_first) {
    const bool wanted = context.backend == Backend::automatic || context.backend == entry.backend;
    if (!wanted || entry.device != context.device) continue;
    if (const Kernels* kernels = find_kernels(entry)) return {entry.backend, kernels};
  }
  throw Error(why_unavailable(context));
}

}  // namespace

std::vector<Backend> available_backends(Device device) {
  std::vector<Backend> backends;
  for (const BackendEntry& entry : fastest_first) {
    if (entry.device == device && find_kernels(entry) != nullptr) backends.push_back(entry.backend);
  }
  return backends;
}

Backend selected_backend(const Context& context) { return select(context).backend; }

const Kernels& selected_kernels(const Context& context) { return *select(context).kernels; }

std::string_view name_of(Backend backend) {
  for (const BackendEntry& entry : fastest_first) {
    if (entry.backend == backend) return entry.name;
  }
  return "automatic";
}

std::string cuda_obstacle() {
#ifdef ATROUS_CUDA_VERSION
  return cuda::old_driver();
#else
  return ATROUS_CUDA_OBSTACLE;
#endif
}

std::string gpu_fault() {
#ifdef ATROUS_CUDA_VERSION
  return cuda::device_fault();
#else
  return {};
#endif
}

std::string cuda_version() {
#ifdef ATROUS_CUDA_VERSION
  return ATROUS_CUDA_VERSION;
#else
  return {};
#endif
}

}  // namespace atrous
