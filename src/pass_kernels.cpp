#include "pass_kernels.hpp"

namespace atrous {

const PassKernels& pass_kernels(Backend backend) {
#ifdef ATROUS_CUDA_VERSION
  if (backend == Backend::cuda_wgmma || backend == Backend::cuda_mma) {
    return cuda::pass_kernels(backend);
  }
#endif
  return cpu::pass_kernels(backend);
}

}  // namespace atrous
