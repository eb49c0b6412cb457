#pragma once

#include <map>
#include <vector>

#include "network_kernels.hpp"

namespace atrous::test {

/// Runs chain jobs on the CPU as the GPU's kernel does: tile by tile and turn by turn, with NaN in
/// every cell that the kernel leaves undefined. So it tests all that the host tells the kernel.
class ChainEmulator final : public NetworkKernels, public ChainKernels {
 public:
  explicit ChainEmulator(chain::Machine machine) : machine_(machine) {}

  [[nodiscard]] const ChainKernels* chains(const Context& /*context*/) const override {
    return this;
  }

  [[nodiscard]] chain::Machine machine(const Context& /*context*/) const override {
    return machine_;
  }
  void pack(std::span<const chain::Packing> packings, const Context& context) const override;
  void run(const chain::Job& job, const Context& context) const override;

  /// Of all calls so far.
  [[nodiscard]] const std::vector<chain::Job>& jobs() const { return jobs_; }

 private:
  chain::Machine machine_;
  mutable std::map<const std::byte*, chain::Packing> packings_;
  mutable std::vector<chain::Job> jobs_;
};

}  // namespace atrous::test
