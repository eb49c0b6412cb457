#include "network_kernels.hpp"

namespace atrous {

const NetworkKernels& network_kernels([[maybe_unused]] Backend backend) {
#ifdef ATROUS_CUDA_VERSION
  if (backend == Backend::cuda_wgmma) return cuda::sm90::network_kernels();
#endif
  static const NetworkKernels without_chains;
  return without_chains;
}

}  // namespace atrous
