#include <cuda_runtime_api.h>

#include "cuda/entry_points.hpp"
#include "kernels.hpp"

namespace atrous::cuda {

const Kernels* find_kernels(Backend backend) {
  int device = 0;
  int major = 0;
  if (cudaGetDevice(&device) != cudaSuccess ||
      cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device) != cudaSuccess) {
    cudaGetLastError();
    return nullptr;
  }
  if (backend == Backend::cuda_wgmma && major == 9) return &sm90::kernels();
  if (backend == Backend::cuda_mma && major >= 8) return &sm80::kernels();
  return nullptr;
}

}  // namespace atrous::cuda
