#include "engine_kernels.hpp"

namespace atrous {

const EngineKernels& engine_kernels([[maybe_unused]] Backend backend) {
#ifdef ATROUS_CUDA_VERSION
  if (backend == Backend::cuda_wgmma) return cuda::sm90::engine_kernels();
  if (backend == Backend::cuda_mma) return cuda::sm80::engine_kernels();
#endif
  return cpu::engine_kernels();
}

}  // namespace atrous
