#include "cuda/pointwise/tensor_sum.cuh"

namespace atrous::cuda::sm90 {
namespace {

/// All that these kernels need to know of the architecture.
struct Target {
  static constexpr bool is_hopper = true;
};

class GpuNetworkKernels final : public NetworkKernels {
 public:
  void sum(const SumArgs& args, const Context& context) const override {
    launch_sum<Target>(args, context);
  }
};

}  // namespace

const NetworkKernels& network_kernels() {
  static const GpuNetworkKernels kernels;
  return kernels;
}

}  // namespace atrous::cuda::sm90
