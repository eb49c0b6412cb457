// The weight gradient's partial sums. Producer warps stage the recomputed activation and dy into a
// ring; consumer warps multiply them over positions. See plan/weight_gradient_plan.hpp.
#pragma once

#include <utility>

#include "cuda/common/launch.cuh"
#include "cuda/common/prestage.cuh"
#include "cuda/common/ring.cuh"
#include "cuda/common/stage_band.cuh"
#include "cuda/common/stage_plane.cuh"
#include "cuda/common/sums.cuh"
#include "plan/weight_gradient_plan.hpp"

namespace atrous::cuda {

struct WeightGradientParams {
  plan::ConvShape shape;
  plan::WeightGradientPlan plan;
  Source x;
  Source dy;
  Prologue prologue;
  bool wants_bias;
  float* partials;
  Divisor length_stages;
  Prestaged prestaged;
};

/// A block's patch of the weights and its share of the positions.
class GradientBlock {
 public:
  __device__ explicit GradientBlock(const WeightGradientParams& params) : params_(params) {
    const plan::WeightGradientPlan& plan = params.plan;
    unsigned rest = blockIdx.x;
    const auto take = [&](unsigned count) {
      return static_cast<int>(std::exchange(rest, rest / count) % count);
    };
    first_tap = take(plan.tap_patches) * plan.patch_taps;
    first_channel = take(plan.group_patches) * plan.patch_groups * plan::fragment_channels;
    first_column = take(plan.column_patches) * plan.tile.columns;
    split = static_cast<int>(rest);
    const auto stretches = static_cast<int>(params.shape.batch * plan.length_stages);
    stages = ceil_div(stretches - split, plan.splits) * params.shape.products;
  }

  struct Stage {
    int sample;
    std::int64_t position;
    int product;
  };

  template <bool Split>
  __device__ Stage stage_at(int index) const {
    const int stretch = (Split ? index / 3 : index) * params_.plan.splits + split;
    const auto [sample, along] = params_.length_stages.divide(stretch);
    return {sample, std::int64_t{along} * params_.plan.stage_length, Split ? index % 3 : 0};
  }

  __device__ float* partial_row(std::int64_t row) const {
    return params_.partials + split * params_.plan.partial_floats +
           row * params_.plan.padded_columns + first_column;
  }

  int first_tap;
  int first_channel;
  int first_column;
  int split;
  int stages;

 private:
  const WeightGradientParams& params_;
};

/// Half a warp reads 64 bytes from each of two neighbouring fp32 planes: they must differ in banks.
template <class T>
__device__ int plane_skew(int plane) {
  return sizeof(T) == 4 ? (plane & 1) * 64 : 0;
}

__device__ inline void await_copies_except(int pending) {
  static_assert(plan::max_gradient_slots <= 4);
  if (pending == 0) return ptx::await_copies<0>();
  if (pending == 1) return ptx::await_copies<1>();
  ptx::await_copies<2>();
}

/// The producer warps share each stage's planes and bands, and request them a whole ring ahead.
template <class T, bool Split>
__device__ void produce_gradient_stages(const WeightGradientParams& params, Ring ring, int warp) {
  const plan::ConvShape& shape = params.shape;
  const plan::WeightGradientPlan& plan = params.plan;
  const GradientBlock block(params);
  const int bands = plan.tile.columns / plan::band_channels;
  const int first_band = plan::producer_warps - 1 - warp;  // Evens out few planes and few bands.
  const bool sums_bias = params.wants_bias && block.first_tap == 0 && block.first_channel == 0;
  float bias_sums[2] = {};

  const auto for_each_operand = [&](const Ring& slot, int index, auto on_plane, auto on_band) {
    const auto stage = block.stage_at<Split>(index);
    const Window<T> x(
        params.x, stage.sample,
        stage.position - shape.pad_left + std::int64_t{block.first_tap} * shape.dilation,
        plan.window_rows);
#pragma unroll 1
    for (int p = warp; p < plan.planes; p += plan::producer_warps) {
      on_plane(x, block.first_channel + p * chunk_elements<T>, stage.product,
               slot.data() + plan::plane_lead_bytes + p * plan.plane_bytes);
    }
    const Window<T> dy(params.dy, stage.sample, stage.position, plan.stage_length);
#pragma unroll 1
    for (int b = first_band; b < bands; b += plan::producer_warps) {
      on_band(dy, block.first_column + b * plan::band_channels, stage.product,
              slot.data() + plan.planes * plan.plane_bytes + b * plan.band_bytes);
    }
  };

  Ring ahead = ring;
  for (int index = 1 - plan.slots; index < block.stages; ++index) {
    if (index >= 0) {
      await_copies_except(plan.slots - 2);
      __syncwarp();
      for_each_operand(
          ring, index,
          [&](const Window<T>& x, int channel, int product, SharedAddress plane) {
            finish_plane<T, Split>(x, params.prologue, channel, first_operand_part(product), plane,
                                   plane_skew<T>(channel / chunk_elements<T>));
          },
          [&](const Window<T>& dy, int channel, int product, SharedAddress band) {
            const float sum = finish_band<T, Split>(dy, channel, second_operand_part(product),
                                                    sums_bias && product == 0, band);
            const bool is_first = channel - block.first_column < 64;
            bias_sums[0] += is_first ? sum : 0;
            bias_sums[1] += is_first ? 0 : sum;
          });
      ring.mark_full();
      ring.advance();
    }
    if (const int next = index + plan.slots - 1; next < block.stages) {
      ahead.await_empty();
      for_each_operand(
          ahead, next,
          [&](const Window<T>& x, int channel, int, SharedAddress to) {
            request_plane(x, channel, to);
            request_norms<T>(params.prologue, channel, shape.in_channels, to);
          },
          [](const Window<T>& dy, int channel, int, SharedAddress to) {
            request_band(dy, channel, to);
          });
      ahead.advance();
    }
    ptx::commit_copies();
  }

  if (!sums_bias) return;
  float* bias_row = block.partial_row(std::int64_t{shape.taps} * shape.in_channels);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float sum = sum_over_lanes<8>(bias_sums[i]);
    const int band = first_band + i * plan::producer_warps;
    if (band < bands && lane_index() < 8) bias_row[band * plan::band_channels + lane_index()] = sum;
  }
}

template <class T>
__device__ void copy_prestaged_stages(const WeightGradientParams& params, Ring ring, int warp) {
  const plan::WeightGradientPlan& plan = params.plan;
  const GradientBlock block(params);
  const int items = plan.planes + plan.tile.columns / plan::band_channels;
  for (int index = 0; index < block.stages; ++index, ring.advance()) {
    const auto [sample, position, product] = block.stage_at<false>(index);
    ring.await_empty();
    for (int item = warp + plan::producer_warps * lane_index(); item < items;
         item += 32 * plan::producer_warps) {
      const int band = item - plan.planes;
      if (band < 0) {
        ptx::copy_bulk(
            ring.data() + plan::plane_lead_bytes + item * plan.plane_bytes - plane_skew<T>(item),
            params.prestaged.plane_at(
                sample, block.first_channel / chunk_elements<T> + item,
                position + std::int64_t{block.first_tap} * params.shape.dilation),
            plan.window_rows * plan::chunk_bytes, ring.full_barrier());
      } else {
        ptx::copy_bulk(
            ring.data() + plan.planes * plan.plane_bytes + band * plan.band_bytes,
            params.prestaged.band_at(sample, block.first_column / plan::band_channels + band,
                                     position / chunk_elements<T> * plan::band_channels),
            plan.band_bytes, ring.full_barrier());
      }
    }
    ring.mark_full();
  }
}

/// Reads 16 channels by 32 bytes of positions out of planes, as a matrix instruction's rows.
template <class T>
struct FragmentReader {
  static constexpr int positions = 2 * chunk_elements<T>;

  __device__ static int lane_offset(int plane_bytes) {
    const int lane = lane_index();
    return sizeof(T) == 4
               ? lane / 8 * plane_bytes - plane_skew<T>(lane / 8) + lane % 4 * plan::chunk_bytes +
                     lane / 4 % 2 * 8
               : lane / 8 % 2 * plane_bytes + (lane % 8 + lane / 16 * 8) * plan::chunk_bytes;
  }

  __device__ static Words read(SharedAddress from) {
    if constexpr (sizeof(T) == 4) {
      const uint2 near = ptx::load_shared_pair(from);
      const uint2 far = ptx::load_shared_pair(from + 4 * plan::chunk_bytes);
      return {{near.x, near.y, far.x, far.y}};
    } else {
      return ptx::load_matrices<true>(from);
    }
  }

  /// The channel in this lane's upper or lower row. fp32 pairs neighbours, to read both at once.
  __device__ static int channel(int half) {
    return sizeof(T) == 4 ? lane_index() / 4 * 2 + half : lane_index() / 4 + 8 * half;
  }
};

template <class Arch, class T, int Columns, int Fragments, bool Split>
__device__ void consume_gradient_stages(const WeightGradientParams& params, Ring ring, int warp) {
  using Engine = typename Arch::template GradientEngine<T>;
  using Reader = FragmentReader<T>;
  const plan::ConvShape& shape = params.shape;
  const plan::WeightGradientPlan& plan = params.plan;
  const GradientBlock block(params);
  const auto group_of = [&](int f) { return (f * plan::consumer_warps + warp) / plan.patch_taps; };
  const auto tap_of = [&](int f) { return (f * plan::consumer_warps + warp) % plan.patch_taps; };

  // A spare fragment repeats the last group, and is dropped at the end.
  int offsets[Fragments];
#pragma unroll
  for (int f = 0; f < Fragments; ++f) {
    const int plane = min(group_of(f), plan.patch_groups - 1) * (plan.planes / plan.patch_groups);
    offsets[f] = plan::plane_lead_bytes + plane * plan.plane_bytes +
                 tap_of(f) * shape.dilation * plan::chunk_bytes +
                 Reader::lane_offset(plan.plane_bytes);
  }

  float sums[Fragments][Columns / 2]{};
  float totals[Fragments][Columns / 2]{};
  for (int index = 0; index < block.stages; ++index, ring.advance()) {
    const auto length = static_cast<int>(min(
        std::int64_t{plan.stage_length}, shape.out_length - block.stage_at<Split>(index).position));
    const SharedAddress bands = ring.data() + plan.planes * plan.plane_bytes;
    if constexpr (Split) zero(sums);
    ring.await_full();
    // Two sets of registers: one is read while the tensor cores use the other.
    Words activations[2][Fragments];
#pragma unroll 1
    for (int first = 0; first < length; first += 2 * Reader::positions) {
#pragma unroll
      for (int set = 0; set < 2; ++set) {
        const int position = first + set * Reader::positions;
#pragma unroll
        for (int f = 0; f < Fragments; ++f) {
          activations[set][f] =
              Reader::read(ring.data() + offsets[f] + position * plan::chunk_bytes);
        }
        Engine::multiply(sums, activations[set],
                         bands + position * element_bytes<T> * plan::band_channels,
                         plan.band_bytes);
        Engine::await_all_but_last();
      }
    }
    Engine::await_all(sums);
    ring.mark_empty(ring.slot());
    if constexpr (Split) add(sums, totals);
  }

  ptx::release_next_kernel();
  const auto& results = Split ? totals : sums;
#pragma unroll
  for (int i = 0; i < 2 * Fragments; ++i) {
    const int f = i / 2;
    const int tap = block.first_tap + tap_of(f);
    const int channel =
        block.first_channel + group_of(f) * plan::fragment_channels + Reader::channel(i % 2);
    if (group_of(f) >= plan.patch_groups || tap >= shape.taps || channel >= shape.in_channels)
      continue;
    float* row = block.partial_row(std::int64_t{tap} * shape.in_channels + channel);
#pragma unroll
    for (int b = 0; b < Columns / 8; ++b) {
      const float* pair = results[f] + 4 * b + i % 2 * 2;
      reinterpret_cast<float2*>(row)[4 * b + lane_index() % 4] = {pair[0], pair[1]};
    }
  }
}

template <class Arch, class T, int Columns, int Fragments, bool Split>
__global__ void __launch_bounds__(ring_threads, 1)
    weight_gradient_kernel(const __grid_constant__ WeightGradientParams params) {
  const Ring ring(params.plan.slots, params.plan.slot_bytes);
  ring.initialize(plan::producer_warps);
  ptx::await_previous_kernel();
  const int warp = warp_index();
  if (warp < plan::consumer_warps) {
    Arch::template become_consumer<184>();
    consume_gradient_stages<Arch, T, Columns, Fragments, Split>(params, ring, warp);
  } else {
    Arch::template become_producer<184>();
    if constexpr (Arch::is_hopper && !Split) {
      if (params.plan.prestaged)
        return copy_prestaged_stages<T>(params, ring, warp - plan::consumer_warps);
    }
    produce_gradient_stages<T, Split>(params, ring, warp - plan::consumer_warps);
  }
}

template <class Arch, class T, bool Split, std::size_t Index = 0>
void launch_gradient_tile(const WeightGradientParams& params, const Context& context) {
  constexpr auto tiles = plan::gradient_tiles<Arch::is_hopper, Split>();
  constexpr plan::WarpTile tile = tiles[Index];
  const plan::WeightGradientPlan& plan = params.plan;
  if constexpr (Index + 1 < tiles.size()) {
    if (plan.tile.columns != tile.columns || plan.tile.fragments != tile.fragments) {
      return launch_gradient_tile<Arch, T, Split, Index + 1>(params, context);
    }
  }
  launch<Arch, weight_gradient_kernel<Arch, T, tile.columns, tile.fragments, Split>>(
      {plan.patches * plan.splits, ring_threads, plan.shared_bytes}, context, params);
}

template <class Arch, class T>
void launch_weight_gradient(const WeightGradientParams& params, const Context& context) {
  if constexpr (std::is_same_v<T, float>) {
    if (params.shape.products > 1) {
      return launch_gradient_tile<Arch, T, true>(params, context);
    }
  }
  launch_gradient_tile<Arch, T, false>(params, context);
}

}  // namespace atrous::cuda
