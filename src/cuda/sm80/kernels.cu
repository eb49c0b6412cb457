#include "cuda/entry_points.hpp"
#include "cuda/kernels.cuh"
#include "cuda/sm80/arch.cuh"

namespace atrous::cuda::sm80 {

const Kernels& kernels() {
  static const GpuKernels<Arch, forward, forward_workspace_bytes> instance;
  return instance;
}

}  // namespace atrous::cuda::sm80
