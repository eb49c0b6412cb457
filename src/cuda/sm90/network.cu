#include "cuda/chain/launch.cuh"

namespace atrous::cuda::sm90 {
namespace {

/// All that these kernels need to know of the architecture.
struct Target {
  static constexpr bool is_hopper = true;
};

class GpuNetworkKernels final : public NetworkKernels {
 public:
  const ChainKernels* chains(const Context& context) const override {
    static const HopperChainKernels<Target> kernels;
    return current_machine<Target>(context).shared_bytes >= chain::shared_bytes ? &kernels
                                                                                : nullptr;
  }

  const WideKernels* wide(const Context& context) const override {
    const bool fits = current_machine<Target>(context).shared_bytes >= wide::shared_bytes;
    return fits ? &wide_kernels() : nullptr;
  }
};

}  // namespace

const NetworkKernels& network_kernels() {
  static const GpuNetworkKernels kernels;
  return kernels;
}

}  // namespace atrous::cuda::sm90
