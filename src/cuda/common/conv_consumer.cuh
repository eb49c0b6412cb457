// The convolution kernel's consumers: they multiply a tile's stages, then finish its results.
#pragma once

#include "cuda/common/conv_work.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/common/ring.cuh"
#include "cuda/common/sums.cuh"
#include "cuda/common/unfold.cuh"

namespace atrous::cuda {

/// Asks for the rows that the epilogue will load, unless staging brings them in anyway.
template <class T>
__device__ void prefetch_side(const Signal& side, const ConvWork& work, const Patch& patch) {
  const bool is_staged = reinterpret_cast<std::uintptr_t>(side.data) == work.input.data;
  if (side.data == nullptr || is_staged) return;
  for (int row = lane_index() / 2; row < patch.channels; row += 16) {
    const T* start = row_of<T>(side, patch.sample, patch.first_channel + row) + patch.position;
    constexpr int line = plan::line_bytes / element_bytes<T>;
#pragma unroll 1
    for (int column = lane_index() % 2 * line; column < patch.length; column += 2 * line) {
      ptx::prefetch_to_l2(start + column);
    }
  }
}

/// Starts all of a tile's matrix instructions. Returns the slot that they may still be reading, or
/// -1.
template <class Engine, bool Split, class Sums>
__device__ __forceinline__ int multiply_tile(const ConvWork& work, Ring& ring, int weights_offset,
                                             int input_offset, Sums& sums, Sums& totals) {
  const plan::ConvPlan& plan = work.plan;
  __builtin_assume(work.stages > 0);  // Or ptxas sees a way round the loop, and serialises it.
  int busy_slot = -1;
  for (int stage = work.stages, steps_left = 0; stage > 0; --stage, ring.advance()) {
    SharedAddress weights = ring.data() + weights_offset;
    SharedAddress input = ring.data() + input_offset;
    if constexpr (Split) zero(sums);
    ring.await_full();
    Engine::multiply(sums, weights, plan.step_weight_bytes / 2, input, plan.plane_bytes);
    input += steps_left > 0 ? work.hop_bytes : work.first_hop_bytes;
    if (steps_left <= 0) steps_left = plan.steps;
    const int steps = steps_left < plan.steps_per_stage ? steps_left : plan.steps_per_stage;
    steps_left -= steps;
    if (busy_slot >= 0) {
      Engine::await_all_but_last();
      ring.mark_empty(busy_slot);
    }
#pragma unroll 1
    for (int step = 1; step < steps; ++step, input += work.hop_bytes) {
      weights += plan.step_weight_bytes;
      Engine::multiply(sums, weights, plan.step_weight_bytes / 2, input, plan.plane_bytes);
    }
    if constexpr (Split || !Engine::is_asynchronous) {
      Engine::await_all(sums);
      ring.mark_empty(ring.slot());
      if constexpr (Split) add(sums, totals);
    } else {
      busy_slot = ring.slot();
    }
  }
  return busy_slot;
}

/// What accumulators and early loads may take of a thread's registers without spilling.
constexpr int epilogue_registers(bool is_hopper, bool split, bool is_gradient) {
  return (is_hopper ? 164 : is_gradient ? 66 : 84) - (split ? 16 : 0);
}

template <class Arch, class T, int Columns, bool Split, bool Folded, Route Way, class Finisher>
__device__ __forceinline__ void consume_conv_stages(const ConvParams<Finisher>& params, Ring ring,
                                                    int warp) {
  const auto& [work, finisher, alignment] = params;
  using Engine = typename Arch::template ConvEngine<T, Columns>;
  constexpr int groups = Folded ? 1 : 2 * Engine::fragments;
  constexpr int registers = epilogue_registers(Arch::is_hopper, Split, Finisher::is_gradient);
  using Sums = float[Engine::fragments][Columns / 2];
  const plan::ConvPlan& plan = work.plan;
  const int worker = warp / Engine::warps;
  const int row_worker = worker & (plan.row_workers - 1);
  const int column_worker = worker >> (plan.row_workers / 2);  // Divides by 1, 2 or 4.
  constexpr int warp_channels = 8 * groups;
  const int warp_channel = row_worker * Engine::rows + warp % Engine::warps * warp_channels;
  const int weights_offset = 2 * plan.plane_bytes + row_worker * Engine::rows * plan::chunk_bytes;
  const int input_offset =
      plan::plane_lead_bytes + column_worker * plan.worker_length * plan::chunk_bytes;
  const SharedAddress buffer = ring.end() + warp * plan.buffer_bytes;
  ptx::await_previous_kernel();
  ptx::release_next_kernel();

  // A tile ahead, so that nothing waits for them.
  float biases[groups];
  const auto load_biases = [&](int index) {
    if (plan.channel_tiles == 1 && index != blockIdx.x) return;
    const int first = work.tile_at(index).channel_tile * plan.tile_channels + warp_channel;
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      biases[group] = finisher.bias_of(first + 8 * group + lane_index() / 4);
    }
  };
  load_biases(static_cast<int>(blockIdx.x));

  for (int index = static_cast<int>(blockIdx.x); index < work.tiles;
       index += static_cast<int>(gridDim.x)) {
    const Tile tile = work.tile_at(index);
    const int stretch = tile.length_tile * plan.column_workers + column_worker;
    const int worker_channel = tile.channel_tile * plan.tile_channels + row_worker * Engine::rows;
    if (stretch >= work.stretches_per_sample || worker_channel >= work.shape.out_channels) {
      for (int stage = 0; stage < work.stages; ++stage, ring.advance()) {
        ring.await_full();
        ring.mark_empty(ring.slot());
      }
      load_biases(index + static_cast<int>(gridDim.x));
      continue;
    }
    Patch patch{.sample = tile.sample,
                .first_channel = tile.channel_tile * plan.tile_channels + warp_channel,
                .position = std::int64_t{stretch} * plan.worker_length,
                .stretch = tile.sample * work.stretches_per_sample + stretch};
    patch.channels = min(warp_channels, work.shape.out_channels - patch.first_channel);
    patch.length = static_cast<int>(
        min(std::int64_t{plan.worker_length}, work.shape.out_length - patch.position));
    prefetch_side<T>(finisher.sides[0], work, patch);

    Sums sums{};
    Sums totals{};
    auto& results = Split ? totals : sums;
    start_rows(results, biases);
    load_biases(index + static_cast<int>(gridDim.x));
    const int busy_slot =
        multiply_tile<Engine, Split>(work, ring, weights_offset, input_offset, sums, totals);

    Epilogue<T, groups, Columns, registers, Way, Finisher> epilogue(finisher, alignment, patch,
                                                                    buffer);
    Engine::await_all(sums);
    if (busy_slot >= 0) ring.mark_empty(busy_slot);
    if constexpr (Folded) unfold(results[0], work.shape.dilation);
    epilogue.finish(results);
  }
}

}  // namespace atrous::cuda
