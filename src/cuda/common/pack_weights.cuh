// Rearranges and rounds the weights for the tensor cores. See plan/conv_plan.hpp for the order.
#pragma once

#include "cuda/common/element.cuh"
#include "plan/conv_plan.hpp"

namespace atrous::cuda {

/// A thread loads this many weights at once: a chunk of input channels for a few output channels.
inline constexpr int pack_item_values = 32;

/// Items run along taps first, then along whichever channels come next in memory.
struct PackJob {
  Array weight;
  plan::PlaneOrder order;
  int row_groups;
  int planes;
  int items;
  Divisor tap_slots;  // A folded step has two.
  Divisor inner;
  Divisor outer;
  Divisor tile_channels;

  PackJob(const plan::ConvShape& shape, const plan::ConvPlan& plan, Array weights,
          plan::PlaneOrder plane_order)
      : weight(weights),
        order(plane_order),
        row_groups(plan.channel_tiles * plan.tile_channels * plan::chunk_bytes /
                   (shape.element_bytes * pack_item_values)),
        planes(2 * plan.depth_steps),
        items(shape.products * row_groups * planes * plan.steps * (plan.folded ? 2 : 1)),
        tap_slots(plan.steps * (plan.folded ? 2 : 1)),
        inner(shape.is_gradient ? row_groups : planes),
        outer(shape.is_gradient ? planes : row_groups),
        tile_channels(plan.tile_channels) {}
};

/// Rows and channels beyond the last ones repeat those.
template <int Rows, int Channels>
__device__ void load_weights(float (&values)[Rows][Channels], Array weight, unsigned first,
                             unsigned row_stride, unsigned channel_stride, int last_row,
                             int last_channel) {
  const auto load = [&]<class Weight>(Weight) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      const Weight* from =
          static_cast<const Weight*>(weight.data) + (first + min(row, last_row) * row_stride);
#pragma unroll
      for (int c = 0; c < Channels; ++c) {
        values[row][c] =
            element_of<Weight>(load_bits(from + min(c, last_channel) * channel_stride), 0);
      }
    }
  };
  if (weight.type == DataType::f32) return load(float{});
  if (weight.type == DataType::f16) return load(__half{});
  load(__nv_bfloat16{});
}

/// One of two steps' parts of a weight. Halving a subnormal is inexact, so one takes the remainder.
template <class T>
__device__ float shared_weight(float value, bool takes_remainder) {
  if constexpr (std::is_same_v<T, float>) {
    return value / 2;
  } else {
    value = element_of<T>(ptx::pack<T>(value, 0), 0);
    const float half = element_of<T>(ptx::pack<T>(value / 2, 0), 0);
    return takes_remainder && isfinite(value) ? value - half : half;
  }
}

template <class T, bool Split>
__device__ void pack_item(const plan::ConvShape& shape, const plan::ConvPlan& plan,
                          const PackJob& job, int item, Words* packed) {
  constexpr int channels = chunk_elements<T>;
  constexpr int rows = pack_item_values / channels;
  const auto [slot_index, slot] = job.tap_slots.divide(item);
  const auto [inner_index, inner] = job.inner.divide(slot_index);
  const auto [product, outer] = job.outer.divide(inner_index);
  const int plane = shape.is_gradient ? outer : inner;
  const auto [in_channel, channel_step] = job.order.channels_of(plane);
  const int out_channel = (shape.is_gradient ? inner : outer) * rows;
  const int step = plan.folded ? slot / 2 : slot;
  const int half = plan.folded ? slot % 2 : 0;
  const int tap = plan::first_tap(step, shape.taps, plan.folded) + half;

  // The input's gradient takes the weights transposed and flipped.
  const unsigned row_stride = shape.taps * (shape.is_gradient ? 1 : shape.in_channels);
  const unsigned channel_stride = shape.taps * (shape.is_gradient ? shape.out_channels : 1);
  const int first_row = min(out_channel, shape.out_channels - 1);
  const int first_channel = min(in_channel, shape.in_channels - 1);
  float values[rows][channels];
  load_weights(values, job.weight,
               first_row * row_stride + first_channel * channel_stride +
                   (shape.is_gradient ? shape.taps - 1 - tap : tap),
               row_stride, channel_stride * channel_step, shape.out_channels - 1 - first_row,
               shape.in_channels - 1 - first_channel);

  // Folded, rows r and r + 8 of each 16 are one channel: they end up in the same thread.
  const auto [channel_tile, within] = job.tile_channels.divide(out_channel);
  const int block = (channel_tile * plan.depth_steps + plane / 2) * shape.products + product;
  packed += ((block * plan.steps + step) * 2 + plane % 2) * plan.weight_plane_chunks +
            (plan.folded ? within / 8 * 16 + half * 8 + within % 8 : within);
  const auto change_each = [&](auto change) {
#pragma unroll
    for (int i = 0; i < pack_item_values; ++i) {
      float& value = values[i / channels][i % channels];
      value = change(value, i % channels);
    }
  };
  if constexpr (std::is_same_v<T, float>) {
    change_each(
        [&](float value, int) { return tf32_operand<Split>(value, second_operand_part(product)); });
  }
  if (in_channel + channels > shape.in_channels) {
    change_each([count = shape.in_channels - in_channel](float value, int c) {
      return c < count ? value : 0;
    });
  }
  if (plan.folded && shape.taps % 2 == 1 && tap == 1) {
    change_each([&](float value, int) { return shared_weight<T>(value, step == 1); });
  }
#pragma unroll
  for (int row = 0; row < rows; ++row) {
    packed[row] = make_chunk<T>([&](int c) { return values[row][c]; });
  }
}

}  // namespace atrous::cuda
