#pragma once

#include <cuda_runtime_api.h>

namespace atrous::cuda {

/// While a thread has one, it takes that thread's launches in place of their stream.
class Recording {
 public:
  static inline thread_local Recording* current = nullptr;

  /// `overlaps`: the kernel may start before the one before it has ended.
  virtual void add(const cudaKernelNodeParams& kernel, bool overlaps) = 0;

 protected:
  ~Recording() = default;
};

}  // namespace atrous::cuda
