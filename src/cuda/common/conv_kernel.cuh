// The fused convolution: one persistent block to a multiprocessor. Producer warps stage x and the
// weights into a ring; consumer warps multiply them, weights as rows and positions as columns, and
// finish the results. `Arch` supplies the matrix instructions. See plan/conv_plan.hpp.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/ring.cuh"
#include "cuda/common/stage_plane.cuh"
#include "cuda/common/sums.cuh"
#include "cuda/common/unfold.cuh"
#include "plan/conv_plan.hpp"

namespace atrous::cuda {

struct ConvOperands {
  plan::ConvShape shape;
  plan::ConvPlan plan;
  Source input;
  Prologue prologue;
  const Words* packed_weights;
};

struct Tile {
  int sample;
  int length_tile;
  int channel_tile;
};

struct ConvWork : ConvOperands {
  int tiles;
  int stages;  // Of one tile.
  int stretches_per_sample;
  int hop_bytes;        // From one step's input to the next one's.
  int first_hop_bytes;  // From the very first step's.
  Divisor channel_tiles;
  Divisor length_tiles;
  Divisor step_groups;

  explicit ConvWork(const ConvOperands& operands)
      : ConvOperands(operands),
        tiles(static_cast<int>(plan.tiles)),
        stages(plan.depth_steps * shape.products * plan.step_groups),
        stretches_per_sample(static_cast<int>(ceil_div(shape.out_length, plan.worker_length))),
        hop_bytes(hop_after(1)),
        first_hop_bytes(hop_after(0)),
        channel_tiles(plan.channel_tiles),
        length_tiles(static_cast<int>(plan.length_tiles)),
        step_groups(plan.step_groups) {}

  /// Neighbouring blocks take the same positions, so that they share x in the L2 cache.
  __device__ Tile tile_at(int index) const {
    const auto [rest, channel_tile] = channel_tiles.divide(index);
    const auto [sample, length_tile] = length_tiles.divide(rest);
    return {sample, length_tile, channel_tile};
  }
  __host__ __device__ int first_tap(int step) const {
    return plan::first_tap(step, shape.taps, plan.folded);
  }
  __device__ int steps_from(int first_step) const {
    return min(plan.steps_per_stage, plan.steps - first_step);
  }

 private:
  int hop_after(int step) const {
    if (plan.steps_per_stage == 1) return 0;
    return (first_tap(step + 1) - first_tap(step)) * shape.dilation * plan::chunk_bytes;
  }
};

template <class Finisher>
struct ConvParams {
  ConvWork work;
  Finisher finisher;
  Alignment alignment;
};

/// Teams of producer warps take stages in turn, so that their memory latencies overlap.
template <class Arch, class T, bool Split>
__device__ void produce_conv_stages(const ConvWork& work, Ring ring, int warp) {
  const plan::ConvPlan& plan = work.plan;
  const int teams = plan::producer_teams(plan.slots);
  const int team_size = plan::team_size(plan.slots);
  const int first_plane = team_size == 2 ? warp % 2 : 0;
  const int last_plane = team_size == 2 ? first_plane : 1;
  int stage = team_size == 2 ? warp / 2 : warp;
  if (stage >= teams) return;
  ring.advance(stage);

  for (int tile_index = static_cast<int>(blockIdx.x);; stage += teams) {
    for (; stage >= work.stages; stage -= work.stages) tile_index += static_cast<int>(gridDim.x);
    if (tile_index >= work.tiles) return;
    const Tile tile = work.tile_at(tile_index);
    const auto [depth_product, step_group] = work.step_groups.divide(stage);
    const int first_channel = (Split ? depth_product / 3 : depth_product) * 2 * chunk_elements<T>;
    const int first_step = step_group * plan.steps_per_stage;
    const Window<T> window(work.input, tile.sample,
                           std::int64_t{tile.length_tile} * plan.tile_length - work.shape.pad_left +
                               std::int64_t{work.first_tap(first_step)} * work.shape.dilation,
                           plan.window_rows);

    const SharedAddress planes = ring.data() + plan::plane_lead_bytes;
    ring.await_empty();
#pragma unroll 1
    for (int p = first_plane; p <= last_plane; ++p) {
      request_plane(window, first_channel + p * chunk_elements<T>, planes + p * plan.plane_bytes);
    }
    // The input is older than the previous kernel, which only makes the weights and the norm.
    ptx::await_previous_kernel();
#pragma unroll 1
    for (int p = first_plane; p <= last_plane; ++p) {
      request_norms<T>(work.prologue, first_channel + p * chunk_elements<T>, work.shape.in_channels,
                       planes + p * plan.plane_bytes);
    }
    if (first_plane == 0) {
      const std::int64_t step =
          (std::int64_t{tile.channel_tile} * plan.depth_steps * work.shape.products +
           depth_product) *
              plan.steps +
          first_step;
      Arch::request_weights(
          ring.data() + 2 * plan.plane_bytes, work.packed_weights + step * 2 * plan.tile_rows,
          work.steps_from(first_step) * plan.step_weight_bytes, ring.full_barrier());
    }
    ptx::commit_copies();
    ptx::await_copies<0>();
    __syncwarp();
#pragma unroll 1
    for (int p = first_plane; p <= last_plane; ++p) {
      finish_plane<T, Split>(window, work.prologue, first_channel + p * chunk_elements<T>,
                             first_operand_part(depth_product % 3), planes + p * plan.plane_bytes);
    }
    ring.mark_full();
    ring.advance(teams);
  }
}

/// Asks for the rows that the epilogue will load, unless staging brings them in anyway.
template <class T>
__device__ void prefetch_side(const Signal& side, const ConvWork& work, const Patch& patch) {
  if (side.data == nullptr || reinterpret_cast<std::uintptr_t>(side.data) == work.input.data)
    return;
  for (int row = lane_index() / 2; row < patch.channels; row += 16) {
    const T* start = row_of<T>(side, patch.sample, patch.first_channel + row) + patch.position;
    constexpr int line = 128 / element_bytes<T>;
#pragma unroll 1
    for (int column = lane_index() % 2 * line; column < patch.length; column += 2 * line) {
      ptx::prefetch_to_l2(start + column);
    }
  }
}

template <class Arch, class T, int Columns, bool Split, bool Folded, class Finisher>
__device__ void consume_conv_stages(const ConvParams<Finisher>& params, Ring ring, int warp) {
  const auto& [work, finisher, alignment] = params;
  using Engine = typename Arch::template ConvEngine<T, Columns>;
  constexpr int groups = Folded ? 1 : 2 * Engine::fragments;
  constexpr int registers =
      (Arch::is_hopper ? 164 : 84) - (Split ? 16 : 0) - 18 * (Finisher::side_count - 1);
  using Finish = Epilogue<T, groups, Columns, registers, Finisher>;
  using Sums = float[Engine::fragments][Columns / 2];
  const plan::ConvPlan& plan = work.plan;
  const int worker = warp / Engine::warps;
  const int row_worker = worker & (plan.row_workers - 1);
  const int column_worker = worker >> (plan.row_workers / 2);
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
    __builtin_assume(work.stages > 0);  // Or ptxas sees a way round the loop, and serialises it.
    int busy_slot = -1;                 // Still being read by the tensor cores.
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

    Finish epilogue(finisher, alignment, patch, buffer);
    Engine::await_all(sums);
    if (busy_slot >= 0) ring.mark_empty(busy_slot);
    if constexpr (Folded) unfold(results[0], work.shape.dilation);
    epilogue.finish(results);
  }
}

template <class Arch, class T, int Columns, bool Split, bool Folded, class Finisher>
__global__ void __launch_bounds__(ring_threads, 1)
    conv_kernel(const __grid_constant__ ConvParams<Finisher> params) {
  const plan::ConvPlan& plan = params.work.plan;
  const Ring ring(plan.slots, plan.slot_bytes);
  ring.initialize(plan::team_size(plan.slots));
  const int warp = warp_index();
  if (warp < plan::consumer_warps) {
    Arch::template become_consumer<200>();
    consume_conv_stages<Arch, T, Columns, Split, Folded>(params, ring, warp);
  } else {
    Arch::template become_producer<200>();
    produce_conv_stages<Arch, T, Split>(params.work, ring, warp - plan::consumer_warps);
  }
}

/// Must directly follow `launch_prepare`, and that kernel must not write the input.
template <class Arch, class T, class Finisher>
void launch_conv(const ConvOperands& operands, const Finisher& finisher,
                 const plan::Machine& machine, const Context& context) {
  const plan::ConvPlan& plan = operands.plan;
  const Grid grid{std::min<std::int64_t>(plan.tiles, machine.multiprocessors), ring_threads,
                  plan.shared_bytes};
  const ConvParams<Finisher> params{ConvWork(operands), finisher,
                                    Alignment::of<T>(finisher, operands.shape.out_length)};
  const auto launch_width = [&]<int Columns, bool Split>() {
    if constexpr (Arch::is_hopper && !Split) {
      if (plan.folded) {
        return launch<Arch, conv_kernel<Arch, T, Columns, Split, true, Finisher>>(grid, context,
                                                                                  params);
      }
    }
    launch<Arch, conv_kernel<Arch, T, Columns, Split, false, Finisher>>(grid, context, params);
  };
  constexpr int widest = Arch::is_hopper ? 256 : 64;
  if constexpr (std::is_same_v<T, float>) {
    if (operands.shape.products > 1) return launch_width.template operator()<widest / 2, true>();
  }
  if constexpr (Arch::is_hopper) {
    if (plan.columns == 64) return launch_width.template operator()<64, false>();
    if (plan.columns == 128) return launch_width.template operator()<128, false>();
  }
  launch_width.template operator()<widest, false>();
}

}  // namespace atrous::cuda
