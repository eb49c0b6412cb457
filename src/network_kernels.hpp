#pragma once

#include <span>

#include "atrous/context.hpp"
#include "atrous/views.hpp"
#include "plan/chain_job.hpp"
#include "plan/wide_job.hpp"

namespace atrous {

/// Runs several layers in one launch, with operands of a 10-bit mantissa.
class ChainKernels {
 public:
  virtual ~ChainKernels() = default;

  [[nodiscard]] virtual chain::Machine machine(const Context& context) const = 0;
  virtual void pack(std::span<const chain::Packing> packings, const Context& context) const = 0;
  virtual void run(const chain::Job& job, const Context& context) const = 0;
};

/// Runs a layer of any stride on blocked tensors, with the maps after it, and the same operands.
class WideKernels {
 public:
  virtual ~WideKernels() = default;

  [[nodiscard]] virtual int multiprocessors(const Context& context) const = 0;
  /// Also writes `wide::zero_bytes` of zeros.
  virtual void pack(std::span<const wide::Packing> packings, DataType type, std::byte* zeros,
                    const Context& context) const = 0;
  virtual void run(const wide::Job& job, const Context& context) const = 0;
};

/// What a back end implements for networks, beside its Kernels and PassKernels.
class NetworkKernels {
 public:
  virtual ~NetworkKernels() = default;

  /// Null if the back end has none within the context's limits.
  [[nodiscard]] virtual const ChainKernels* chains(const Context& /*context*/) const {
    return nullptr;
  }
  /// Likewise.
  [[nodiscard]] virtual const WideKernels* wide(const Context& /*context*/) const {
    return nullptr;
  }
};

/// For a back end that this build has.
const NetworkKernels& network_kernels(Backend backend);

namespace cuda::sm90 {
const NetworkKernels& network_kernels();
const WideKernels& wide_kernels();
}  // namespace cuda::sm90

}  // namespace atrous
