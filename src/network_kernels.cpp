#include "network_kernels.hpp"

namespace atrous {

const NetworkKernels& network_kernels([[maybe_unused]] Backend backend) {
#ifdef ATROUS_CUDA_VERSION
  if (backend == Backend::cuda_wgmma) return cuda::sm90::network_kernels();
  if (backend == Backend::cuda_mma) return cuda::sm80::network_kernels();
#endif
  return cpu::network_kernels();
}

}  // namespace atrous
