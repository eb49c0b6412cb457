#include "cuda/engine/launch.cuh"

namespace atrous::cuda::sm80 {
namespace {

struct Target {
  static constexpr bool is_hopper = false;
};

}  // namespace

const EngineKernels& engine_kernels() {
  static const GpuEngineKernels<Target> kernels;
  return kernels;
}

}  // namespace atrous::cuda::sm80
