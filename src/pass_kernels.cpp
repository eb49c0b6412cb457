#include "pass_kernels.hpp"

namespace atrous {

const PassKernels& pass_kernels(Backend backend) {
  if (backend == Backend::cuda_wgmma || backend == Backend::cuda_mma) {
    throw Error("the GPU has no kernels for a network's passes");
  }
  return cpu::pass_kernels(backend);
}

}  // namespace atrous
