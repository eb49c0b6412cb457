// The current device's limits, and kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <limits>
#include <string>
#include <type_traits>

#include "atrous/context.hpp"
#include "cuda/core/recording.hpp"
#include "plan/steering.hpp"

namespace atrous::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw Error(std::string("CUDA failed: ") + cudaGetErrorString(status));
}

inline int current_device() {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()));
  return value;
}

template <class Arch>
plan::Machine current_machine(const Context& context) {
  auto shared_bytes =
      static_cast<std::size_t>(device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
  if (context.shared_memory_limit != 0) {
    shared_bytes = std::min(shared_bytes, context.shared_memory_limit);
  }
  return plan::steered({Arch::is_hopper, device_attribute(cudaDevAttrMultiProcessorCount),
                        static_cast<int>(shared_bytes)});
}

struct Grid {
  std::int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

/// Every kernel launched here must call ptx::await_previous_kernel(). Kernels take `Arch` as a
/// template argument even if they do not use it, as each back end compiles its own.
template <class Arch, auto Kernel, class Params>
void launch(const Grid& grid, const Context& context, const Params& params) {
  static_assert(std::is_same_v<decltype(Kernel), void (*)(Params)>, "a recording converts nothing");
  if (grid.blocks == 0) return;
  if (grid.blocks > std::numeric_limits<int>::max()) throw Error("the tensor is too large");
  if (grid.shared_bytes > 0) {
    static std::atomic<std::uint64_t> prepared_devices{0};
    const int device = current_device();
    const std::uint64_t bit = device < 64 ? std::uint64_t{1} << device : 0;
    if ((prepared_devices & bit) == 0) {
      cudaFuncAttributes kernel{};
      check(cudaFuncGetAttributes(&kernel, Kernel));
      check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) -
                                     static_cast<int>(kernel.sharedSizeBytes)));
      prepared_devices |= bit;
    }
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(context.stream),
                                  .attrs = &overlap,
                                  .numAttrs = Arch::is_hopper ? 1 : 0};
  if (Recording::current == nullptr) return check(cudaLaunchKernelEx(&config, Kernel, params));
  void* arguments[]{const_cast<Params*>(&params)};
  Recording::current->add({.func = reinterpret_cast<void*>(Kernel),
                           .gridDim = config.gridDim,
                           .blockDim = config.blockDim,
                           .sharedMemBytes = static_cast<unsigned>(grid.shared_bytes),
                           .kernelParams = arguments,
                           .extra = nullptr},
                          Arch::is_hopper);
}

}  // namespace atrous::cuda
