#pragma once

#include <vector>

#include "network_kernels.hpp"

namespace atrous::test {

/// Runs wide jobs on the CPU from the same packed weights, copies and instructions as the GPU's
/// kernel, with NaN in all that no copy fills. So it tests all that the host tells the kernel.
class WideEmulator final : public NetworkKernels, public WideKernels {
 public:
  explicit WideEmulator(int multiprocessors, const ChainKernels* chains = nullptr)
      : multiprocessors_(multiprocessors), chains_(chains) {}

  [[nodiscard]] const ChainKernels* chains(const Context& /*context*/) const override {
    return chains_;
  }
  [[nodiscard]] const WideKernels* wide(const Context& /*context*/) const override { return this; }

  [[nodiscard]] int multiprocessors(const Context& /*context*/) const override {
    return multiprocessors_;
  }
  void pack(std::span<const wide::Packing> packings, DataType type, std::byte* zeros,
            const Context& context) const override;
  void run(const wide::Job& job, const Context& context) const override;

  /// Of all calls so far.
  [[nodiscard]] const std::vector<wide::Job>& jobs() const { return jobs_; }

 private:
  int multiprocessors_;
  const ChainKernels* chains_;
  mutable std::vector<wide::Job> jobs_;
};

}  // namespace atrous::test
