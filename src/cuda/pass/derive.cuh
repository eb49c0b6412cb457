// Derives the weights of many layers in one launch. A row is one output's, in one phase, and its
// positions are the inputs' taps.
#pragma once

#include <span>

#include "cuda/pass/steps.cuh"

namespace atrous::cuda::passes {

struct LayerJob {
  Tiling tiling;
  Divisor taps;
  pass::Derivation derivation;
};

/// Larger parameters need a newer driver.
inline constexpr int max_layer_jobs = 4000 / (sizeof(LayerJob) + sizeof(int));

struct DeriveJob {
  int first_blocks[max_layer_jobs];  ///< Past the grid for those that are unused.
  LayerJob layers[max_layer_jobs];
};

__device__ __forceinline__ Fetched<narrow_quads> fetch_weights(const LayerJob& job, int output,
                                                               int phase,
                                                               const Place<narrow_quads>& place) {
  const pass::Derivation& layer = job.derivation;
  const bool flips = layer.is_transposed;
  const int64_t input_step = (flips ? layer.out_channels : 1) * layer.kernel_size;
  const auto tap_step = static_cast<int>(flips ? -layer.period : layer.period);
  const int64_t first = output * (flips ? 1 : layer.in_channels) * layer.kernel_size +
                        (flips ? (layer.taps - 1) * layer.period : 0) + layer.first_phase + phase;
  const void* const source = advance(layer.source.data, layer.source.type, first);
  if (tap_step == 1 && layer.taps == layer.kernel_size) {
    return fetch(source, layer.source.type, place, false);
  }
  Fetched<narrow_quads> fetched;
  with_width(layer.source.type, [&]<class Bits>(Bits) {
    unrolled<quad * narrow_quads>([&](int i) {
      const auto [input, tap] = job.taps.divide(static_cast<int>(place.first) + place.offset(i));
      const Bits* const weight = static_cast<const Bits*>(source) + input * input_step;
      const int offset = tap * tap_step;
      if (place.has(i)) fetched.words[i] = weight[offset];
    });
  });
  return fetched;
}

__global__ void __launch_bounds__(max_threads)
    derive_kernel(const __grid_constant__ DeriveJob all) {
  int index = -1;
  unrolled<max_layer_jobs>(
      [&](int i) { index += all.first_blocks[i] <= static_cast<int>(blockIdx.x); });
  const LayerJob& job = all.layers[index];
  const pass::Derivation& layer = job.derivation;
  const Share share = job.tiling.share(blockIdx.x - all.first_blocks[index], threadIdx.x);
  await_and_release();
  if (share.team >= share.rows || share.phase >= layer.phases) return;

  const int output = share.first_row + share.team;
  const int64_t row = layer.is_transposed ? share.phase * layer.out_channels + output
                                          : output * layer.phases + share.phase;
  const int64_t length = layer.weight.data == nullptr ? 0 : layer.in_channels * layer.taps;
  void* const result = advance(layer.weight.data, layer.weight.type, row * length);
  const Place<narrow_quads> place(
      share.first + share.offset() - into_quad(result, layer.weight.type), length,
      job.tiling.quad_step());
  const Fetched<narrow_quads> fetched = fetch_weights(job, output, share.phase, place);
  const Terms norm = pass::running_terms(layer.norm, layer.eps, output, Reader{});
  Bunch<narrow_quads> weights = fetched.unpack(layer.source.type);
  weights.change([&](float weight, int) { return weight * norm.scale; });
  store(result, layer.weight.type, place, weights);

  const bool starts_row = share.first == 0 && share.lane == 0;
  if (layer.bias != nullptr && starts_row && (layer.is_transposed || share.phase == 0)) {
    layer.bias[layer.is_transposed ? row : output] =
        fmaf(read_or(layer.source_bias, output, 0) - norm.mean, norm.scale, norm.shift);
  }
}

inline LayerJob job_for(const pass::Derivation& layer) {
  // A transposed layer's source runs along the outputs, so a tile needs many of those.
  constexpr int transposed_lanes = 8;
  const int64_t length = layer.weight.data == nullptr ? 1 : to_int(layer.in_channels * layer.taps);
  const int phases = phases_in_tile(layer.phases);
  const RowCut cut = cut_row<narrow_quads>(
      length + alignment_slack({layer.weight.data, 0, length}, layer.weight.type),
      layer.is_transposed ? transposed_lanes : max_threads / phases);
  to_int(layer.kernel_size);
  return {{{.rows = layer.out_channels},
           layer.out_channels,
           cut,
           max_threads / phases / cut.lanes,
           1,
           layer.phases,
           phases},
          Divisor(to_int(layer.taps)),
          layer};
}

inline void launch_derive(std::span<const pass::Derivation> layers, Backend backend,
                          const Context& context) {
  for (std::size_t first = 0; first < layers.size(); first += max_layer_jobs) {
    DeriveJob all{};
    int64_t blocks = 0;
    for (std::size_t i = 0; i < max_layer_jobs; ++i) {
      all.first_blocks[i] = to_int(blocks);
      if (first + i >= layers.size()) continue;
      all.layers[i] = job_for(layers[first + i]);
      blocks += all.layers[i].tiling.blocks;
    }
    launch_pass<derive_kernel>({blocks, max_threads}, backend, context, all);
  }
}

}  // namespace atrous::cuda::passes
