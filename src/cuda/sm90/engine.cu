#include "cuda/engine/launch.cuh"

namespace atrous::cuda::sm90 {
namespace {

struct Target {
  static constexpr bool is_hopper = true;
};

}  // namespace

const EngineKernels& engine_kernels() {
  static const GpuEngineKernels<Target> kernels;
  return kernels;
}

}  // namespace atrous::cuda::sm90
