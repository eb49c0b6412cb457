// The weight-gradient kernel's producers: they fill the ring with planes of the recomputed
// activation and bands of dy.
#pragma once

#include "cuda/core/ring.cuh"
#include "cuda/stage/band.cuh"
#include "cuda/stage/plane.cuh"
#include "cuda/weight_gradient/work.cuh"

namespace atrous::cuda {

__device__ inline void await_copies_except(int pending) {
  static_assert(plan::max_gradient_slots <= 4);
  if (pending == 0) return ptx::await_copies<0>();
  if (pending == 1) return ptx::await_copies<1>();
  ptx::await_copies<2>();
}

/// The producer warps share each stage, and request their shares a whole ring ahead.
template <class Request, class Finish>
__device__ void fill_ring(Ring ring, int slots, int stages, Request request, Finish finish) {
  Ring ahead = ring;
  for (int index = 1 - slots; index < stages; ++index) {
    if (index >= 0) {
      await_copies_except(slots - 2);
      __syncwarp();
      finish(ring, index);
      ring.mark_full();
      ring.advance();
    }
    if (const int next = index + slots - 1; next < stages) {
      ahead.await_empty();
      request(ahead, next);
      ahead.advance();
    }
    ptx::commit_copies();
  }
}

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
      on_plane(x, block.first_channel / chunk_elements<T> + p, stage.product,
               slot_plane(slot, plan, p));
    }
    const Window<T> dy(params.dy, stage.sample, stage.position, plan.stage_length);
#pragma unroll 1
    for (int b = first_band; b < bands; b += plan::producer_warps) {
      on_band(dy, block.first_column + b * plan::band_channels, stage.product,
              slot_band(slot, plan, b));
    }
  };

  const auto request = [&](const Ring& slot, int index) {
    for_each_operand(
        slot, index,
        [&](const Window<T>& x, int p, int, Plane to) {
          request_plane(x, x.channels_of(p), to);
          request_norms<T>(params.prologue, x.channels_of(p), shape.in_channels, to.lead());
        },
        [](const Window<T>& dy, int channel, int, Band to) { request_band(dy, channel, to); });
  };
  const auto finish = [&](const Ring& slot, int index) {
    for_each_operand(
        slot, index,
        [&](const Window<T>& x, int p, int product, Plane plane) {
          stage_plane<T, Split>(x, params.prologue, x.channels_of(p), first_operand_part(product),
                                plane, plane.lead(), plane_skew<T>(p));
        },
        [&](const Window<T>& dy, int channel, int product, Band band) {
          const float sum = stage_band<T, Split>(dy, channel, second_operand_part(product),
                                                 sums_bias && product == 0, band);
          const bool is_first = channel - block.first_column < 64;
          bias_sums[0] += is_first ? sum : 0;
          bias_sums[1] += is_first ? 0 : sum;
        });
  };
  fill_ring(ring, plan.slots, block.stages, request, finish);

  if (!sums_bias) return;
  float* bias_row = block.partial_row(std::int64_t{shape.taps} * shape.in_channels);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float sum = sum_over_lanes<8>(bias_sums[i]);
    const int band = first_band + i * plan::producer_warps;
    if (band < bands && lane_index() < 8) bias_row[band * plan::band_channels + lane_index()] = sum;
  }
}

template <class Arch, class T>
__device__ void copy_prestaged_stages(const WeightGradientParams& params, Ring ring, int warp) {
  const plan::WeightGradientPlan& plan = params.plan;
  const GradientBlock block(params);
  const auto request = [&](const Ring& slot, int index) {
    const auto [sample, position, product] = block.stage_at<false>(index);
    const std::int64_t row = position + std::int64_t{block.first_tap} * params.shape.dilation;
    for (int p = warp; p < plan.planes; p += plan::producer_warps) {
      Arch::request_packed(
          slot_plane(slot, plan, p).start - plane_skew<T>(p),
          params.prestaged.plane_at(sample, block.first_channel / chunk_elements<T> + p, row),
          plan.window_rows * plan::chunk_bytes, slot.full_barrier());
    }
    for (int b = warp; b < plan.tile.columns / plan::band_channels; b += plan::producer_warps) {
      Arch::request_packed(
          slot_band(slot, plan, b).start,
          params.prestaged.band_at(sample, block.first_column / plan::band_channels + b,
                                   position / chunk_elements<T> * plan::band_channels),
          plan.band_bytes, slot.full_barrier());
    }
  };
  fill_ring(ring, plan.slots, block.stages, request, [](const Ring&, int) {});
}

}  // namespace atrous::cuda
