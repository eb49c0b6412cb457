#include "training/jobs.hpp"

namespace atrous::training {

const JobRunner& job_runner(Backend backend) {
#ifdef ATROUS_CUDA_VERSION
  if (backend == Backend::cuda_wgmma || backend == Backend::cuda_mma)
    return cuda::job_runner(backend);
#endif
  return cpu::job_runner(backend);
}

}  // namespace atrous::training
