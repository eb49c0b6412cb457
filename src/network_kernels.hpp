#pragma once

#include <cstdint>
#include <span>

#include "atrous/context.hpp"
#include "atrous/views.hpp"
#include "plan/chain_job.hpp"

namespace atrous {

/// result = first + second, or a copy of `first` if `second` is absent.
struct SumArgs {
  std::int64_t batch = 0;
  std::int64_t channels = 0;
  std::int64_t length = 0;
  DataType type = DataType::f32;
  Signal first{};
  Signal second{};
  MutableSignal result{};
};

/// Runs several layers in one launch, with operands of a 10-bit mantissa.
class ChainKernels {
 public:
  virtual ~ChainKernels() = default;

  [[nodiscard]] virtual chain::Machine machine(const Context& context) const = 0;
  virtual void pack(std::span<const chain::Packing> packings, const Context& context) const = 0;
  virtual void run(const chain::Job& job, const Context& context) const = 0;
};

/// What a back end implements for networks, beside its Kernels.
class NetworkKernels {
 public:
  virtual ~NetworkKernels() = default;

  virtual void sum(const SumArgs& args, const Context& context) const = 0;
  /// Null if the back end has none within the context's limits.
  [[nodiscard]] virtual const ChainKernels* chains(const Context& /*context*/) const {
    return nullptr;
  }
};

/// For a back end that this build has.
const NetworkKernels& network_kernels(Backend backend);

namespace cpu {
const NetworkKernels& network_kernels();
}
namespace cuda::sm80 {
const NetworkKernels& network_kernels();
}
namespace cuda::sm90 {
const NetworkKernels& network_kernels();
}

}  // namespace atrous
