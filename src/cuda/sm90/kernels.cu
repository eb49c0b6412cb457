#include "cuda/entry_points.hpp"
#include "cuda/kernels.cuh"
#include "cuda/sm90/arch.cuh"

namespace atrous::cuda::sm90 {

const Kernels& kernels() {
  static const GpuKernels<Arch, forward, forward_workspace_bytes> instance;
  return instance;
}

}  // namespace atrous::cuda::sm90
