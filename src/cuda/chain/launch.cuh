// The chain kernels behind the back-end interface.
#pragma once

#include "cuda/chain/kernel.cuh"
#include "cuda/chain/pack.cuh"
#include "cuda/core/launch.cuh"
#include "network_kernels.hpp"

namespace atrous::cuda {

template <class Arch>
class HopperChainKernels final : public ChainKernels {
 public:
  chain::Machine machine(const Context& context) const override {
    return {.multiprocessors = current_machine<Arch>(context).multiprocessors};
  }

  void pack(std::span<const chain::Packing> packings, const Context& context) const override {
    while (!packings.empty()) {
      const auto count = std::min<std::size_t>(packings.size(), chains::PackJob::max_layers);
      chains::PackJob job{};
      std::ranges::transform(packings.first(count), job.layers, compact);
      const bool all_fold = std::ranges::all_of(
          packings.first(count), [](const chain::Packing& one) { return one.layout.fold == 2; });
      job.layer_rows = Divisor(all_fold ? chain::rows / 2 : chain::rows);
      launch<Arch, chains::pack_kernel<Arch>>(
          {static_cast<std::int64_t>(count) * job.layer_rows.value(), chains::threads}, context,
          job);
      packings = packings.subspan(count);
    }
  }

  void run(const chain::Job& job, const Context& context) const override {
    Grid grid{job.tiles, chains::threads, chain::shared_bytes};
    // Blocks that start early crowd onto the first idle multiprocessors, unless they do not fit.
    if (const plan::Machine machine = current_machine<Arch>(context);
        job.tiles <= machine.multiprocessors && !job.is_independent) {
      grid.shared_bytes = std::min(machine.shared_bytes, chain::shared_bytes + 4096);
    }
    using enum chain::Gating;
    if (job.gating == records) return launch_folded<records>(grid, context, job);
    if (job.gating == replays) return launch_folded<replays>(grid, context, job);
    if (job.has_pointwise) return launch_folded<none, true>(grid, context, job);
    launch_folded<none>(grid, context, job);
  }

 private:
  template <chain::Gating Mode, bool HasPointwise = false>
  static void launch_folded(const Grid& grid, const Context& context, const chain::Job& job) {
    if (job.fold == 1)
      return launch<Arch, chains::chain_kernel<1, Mode, HasPointwise>>(grid, context, job);
    launch<Arch, chains::chain_kernel<2, Mode, HasPointwise>>(grid, context, job);
  }

  static chains::PackedLayer compact(const chain::Packing& packing) {
    const auto& [weight, bias, gamma, beta, mean, var] = *packing.weights;
    return {.data = {weight.data, bias.data, gamma.data, beta.data, mean.data, var.data},
            .packed = packing.packed,
            .eps = packing.layer->eps,
            .types = {weight.type, bias.type, gamma.type, beta.type, mean.type, var.type},
            .in_channels = static_cast<std::uint8_t>(packing.layer->in_channels),
            .out_channels = static_cast<std::uint8_t>(packing.layer->out_channels),
            .fold = static_cast<std::uint8_t>(packing.layout.fold),
            .levels = static_cast<std::uint8_t>(packing.layout.levels),
            .kernel_size = static_cast<std::uint16_t>(packing.layout.kernel_size),
            .spacing = static_cast<std::uint16_t>(packing.layout.spacing)};
  }
};

}  // namespace atrous::cuda
