// Rearranges and rounds the weights for the tensor cores. See plan/conv_plan.hpp for the order.
#pragma once

#include "cuda/core/element.cuh"
#include "plan/conv_plan.hpp"

namespace atrous::cuda {

/// A thread loads this many weights at once: a few chunks of the packed ones.
inline constexpr int pack_item_values = 32;

/// An item's input channels: a plane's, or half as many of twice the rows.
constexpr int pack_item_channels(int operand_bytes, bool is_transposed) {
  return plan::chunk_bytes / operand_bytes / (is_transposed ? 2 : 1);
}

/// Items run along taps first, then along whichever channels come next in memory.
struct PackJob {
  Array weight;
  plan::PlaneOrder order;
  int row_groups;
  int channel_groups;
  int items;
  Divisor taps;
  Divisor tap_slots;  // A folded step has two.
  Divisor inner;
  Divisor outer;
  Divisor warp_rows;
  Divisor tile_rows;  // Not counting those that folding adds.

  PackJob() = default;
  PackJob(const plan::ConvShape& shape, const plan::ConvPlan& plan, Array weights,
          plan::PlaneOrder plane_order)
      : weight(weights),
        order(plane_order),
        row_groups(plan.channel_tiles * plan.tile_rows / (plan.folded ? 2 : 1) *
                   pack_item_channels(plan.operand_bytes, plan.transposes_weights) /
                   pack_item_values),
        channel_groups(plan.depth_steps * (plan.transposes_weights ? 4 : 2)),
        items(shape.products * row_groups * channel_groups * plan.steps * (plan.folded ? 2 : 1)),
        taps(shape.taps),
        tap_slots(plan.steps * (plan.folded ? 2 : 1)),
        inner(shape.flips_weights ? row_groups : channel_groups),
        outer(shape.flips_weights ? channel_groups : row_groups),
        warp_rows(plan::warp_rows(plan)),
        tile_rows(plan.tile_rows / (plan.folded ? 2 : 1)) {}
};

/// Rows beyond the last one repeat it.
template <int Rows, int Channels>
__device__ void load_weights(float (&values)[Rows][Channels], Array weight, unsigned first,
                             unsigned row_stride, int last_row,
                             const unsigned (&channel_offsets)[Channels]) {
  const auto load = [&]<class Weight>(Weight) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      const Weight* from =
          static_cast<const Weight*>(weight.data) + (first + min(row, last_row) * row_stride);
#pragma unroll
      for (int c = 0; c < Channels; ++c)
        values[row][c] = element_of<Weight>(load_bits(from + channel_offsets[c]), 0);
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

/// One thread's weights, which become operands of type `T`.
template <class T, bool Transposed = false>
class PackItem {
 public:
  static constexpr int channels = pack_item_channels(element_bytes<T>, Transposed);
  static constexpr int rows = pack_item_values / channels;
  using Values = float[rows][channels];

  __device__ PackItem(const plan::ConvShape& shape, const plan::ConvPlan& plan, const PackJob& job,
                      int item)
      : shape_(shape), plan_(plan), job_(job) {
    const auto [slot_index, slot] = job.tap_slots.divide(item);
    const auto [inner_index, inner] = job.inner.divide(slot_index);
    const auto [product, outer] = job.outer.divide(inner_index);
    product_ = product;
    const int channel_group = shape.flips_weights ? outer : inner;
    plane_ = Transposed ? channel_group / 2 : channel_group;
    first_place_ = Transposed ? channel_group % 2 * channels : 0;
    in_channels_ = job.order.channels_of(plane_, element_bytes<T>);
    in_channels_.first = in_channels_.at(first_place_);
    row_ = (shape.flips_weights ? inner : outer) * rows;
    step_ = plan.folded ? slot / 2 : slot;
    half_ = plan.folded ? slot % 2 : 0;
    tap_ = plan::first_tap(step_, shape.taps, plan.folded) + half_;
  }

  /// Channels beyond the last one repeat it.
  __device__ int in_channel(int c) const { return min(in_channels_.at(c), shape_.in_channels - 1); }

  __device__ void load(Values& values) const {
    // The input's gradient takes the weights transposed and flipped.
    const unsigned row_stride = shape_.taps * (shape_.flips_weights ? 1 : shape_.in_channels);
    const unsigned channel_stride = shape_.taps * (shape_.flips_weights ? shape_.out_channels : 1);
    const auto [warp, row] = job_.warp_rows.divide(row_);
    const int step = plan_.channel_step;
    const int first_row = min(plan::channels_of_warp(warp, plan_.warp_channels, step).at(row),
                              shape_.out_channels - 1);
    unsigned channel_offsets[channels];
#pragma unroll
    for (int c = 0; c < channels; ++c) channel_offsets[c] = in_channel(c) * channel_stride;
    load_weights(values, job_.weight,
                 first_row * row_stride + (shape_.flips_weights ? shape_.taps - 1 - tap_ : tap_),
                 row_stride * step, (shape_.out_channels - 1 - first_row) >> (step - 1),
                 channel_offsets);
  }

  template <class Change>
  __device__ static void change_each(Values& values, Change change) {
#pragma unroll
    for (int i = 0; i < pack_item_values; ++i) {
      float& value = values[i / channels][i % channels];
      value = change(value, i / channels, i % channels);
    }
  }

  template <bool Split = false>
  __device__ void store(Values& values, Words* packed) const {
    if constexpr (std::is_same_v<T, float>) {
      change_each(values, [&](float value, int, int) {
        return tf32_operand<Split>(value, second_operand_part(product_));
      });
    }
    // Only the last planes lack channels, and theirs are consecutive.
    if (const int count = shape_.in_channels - in_channels_.first; count < channels)
      change_each(values, [&](float value, int, int c) { return c < count ? value : 0; });
    if (plan_.folded && shape_.taps % 2 == 1 && tap_ == 1)
      change_each(values,
                  [&](float value, int, int) { return shared_weight<T>(value, step_ == 1); });

    // Folded, rows r and r + 8 of each 16 are one channel: they end up in the same thread.
    const auto [channel_tile, within] = job_.tile_rows.divide(row_);
    const int slab = (channel_tile * plan_.depth_steps + plane_ / 2) * shape_.products + product_;
    packed += plan::first_packed_chunk(plan_, slab, step_, plane_ % 2) +
              (plan_.folded ? within / 8 * 16 + half_ * 8 + within % 8 : within) + first_place_;
#pragma unroll
    for (int i = 0; i < (Transposed ? channels : rows); ++i)
      packed[i] = make_chunk<T>([&](int e) { return Transposed ? values[e][i] : values[i][e]; });
  }

 private:
  const plan::ConvShape& shape_;
  const plan::ConvPlan& plan_;
  const PackJob& job_;
  int product_;
  int plane_;
  int first_place_;  // In the plane.
  plan::Channels in_channels_{0};
  int row_;
  int step_;
  int half_;
  int tap_;
};

template <class T, bool Split, bool Transposed>
__device__ void pack_item(const plan::ConvShape& shape, const plan::ConvPlan& plan,
                          const PackJob& job, int index, Words* packed) {
  const PackItem<T, Transposed> item(shape, plan, job, index);
  typename PackItem<T, Transposed>::Values values;
  item.load(values);
  item.template store<Split>(values, packed);
}

}  // namespace atrous::cuda
