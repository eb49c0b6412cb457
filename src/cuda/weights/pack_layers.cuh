// Packs the weights of many layers in one launch.
#pragma once

#include <span>

#include "cuda/weights/prepare.cuh"
#include "linked_kernels.hpp"

namespace atrous::cuda {

/// What packing reads of a LayerPacking, so that more fit a launch's parameters.
class PackedLayer {
 public:
  PackedLayer() = default;
  PackedLayer(const LayerPacking& packing, int first)
      : job_(packing.shape, packing.plan, packing.weight, packing.order),
        packed_(static_cast<Words*>(packing.packed)),
        first_block_(first),
        in_channels_(packing.shape.in_channels),
        out_channels_(packing.shape.out_channels),
        depth_steps_(packing.plan.depth_steps),
        warp_channels_(static_cast<std::uint8_t>(packing.plan.warp_channels)),
        channel_step_(static_cast<std::uint8_t>(packing.plan.channel_step)),
        flips_weights_(packing.shape.flips_weights),
        folded_(packing.plan.folded),
        transposes_(packing.plan.transposes_weights) {}

  [[nodiscard]] __device__ int first_block() const { return first_block_; }
  [[nodiscard]] int blocks() const { return ceil_div(job_.items, prepare_threads); }

  template <class T, bool Split, bool MayTranspose>
  __device__ void pack(int item) const {
    if (item >= job_.items) return;
    const plan::ConvShape shape{.in_channels = in_channels_,
                                .out_channels = out_channels_,
                                .taps = job_.taps.value(),
                                .products = Split ? 3 : 1,
                                .flips_weights = flips_weights_};
    plan::ConvPlan plan{};
    plan.folded = folded_;
    plan.warp_channels = warp_channels_;
    plan.channel_step = channel_step_;
    plan.depth_steps = depth_steps_;
    plan.steps = plan::conv_steps(shape, folded_);
    plan.weight_plane_chunks = job_.tile_rows.value() * (folded_ ? 2 : 1);
    if (MayTranspose && transposes_)
      return pack_item<T, Split, MayTranspose>(shape, plan, job_, item, packed_);
    pack_item<T, Split, false>(shape, plan, job_, item, packed_);
  }

 private:
  PackJob job_;
  Words* packed_;
  int first_block_;
  int in_channels_;
  int out_channels_;
  int depth_steps_;
  std::uint8_t warp_channels_;
  std::uint8_t channel_step_;
  bool flips_weights_;
  bool folded_;
  bool transposes_;
};

struct PackLayersJob {
  static constexpr int max_layers = (4096 - 8) / sizeof(PackedLayer);
  int count = 0;
  PackedLayer layers[max_layers];
};

template <class Arch, class T, bool Split>
__global__ void __launch_bounds__(prepare_threads)
    pack_layers_kernel(const __grid_constant__ PackLayersJob job) {
  static_assert(sizeof(job) <= 4096, "the limit of a kernel's parameters");
  const auto block = static_cast<int>(blockIdx.x);
  int index = job.count - 1;
  while (job.layers[index].first_block() > block) --index;
  const PackedLayer& layer = job.layers[index];
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  layer.pack<T, Split, plan::has_transposed_weights(Arch::is_hopper, element_bytes<T>, false)>(
      (block - layer.first_block()) * prepare_threads + static_cast<int>(threadIdx.x));
}

template <class Arch, class T, bool Split>
void pack_layers(std::span<const LayerPacking> packings, const Context& context) {
  while (!packings.empty()) {
    PackLayersJob job{};
    int blocks = 0;
    for (; job.count < PackLayersJob::max_layers && !packings.empty(); ++job.count) {
      job.layers[job.count] = {packings.front(), blocks};
      blocks += job.layers[job.count].blocks();
      packings = packings.subspan(1);
    }
    launch<Arch, pack_layers_kernel<Arch, T, Split>>({blocks, prepare_threads}, context, job);
  }
}

}  // namespace atrous::cuda
