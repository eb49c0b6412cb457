// The preparation for a compact plan: its scaled fp16 weights, and all that its native plan needs.
#pragma once

#include "cuda/weights/prepare.cuh"

namespace atrous::cuda {

inline constexpr int compact_threads = 256;

struct CompactPreparation {
  Preparation compact;
  Preparation native;
  float* output_units;
};

/// A whole block packs a group of output channels, as their scales follow from all their weights.
__device__ inline void pack_compact_rows(const Preparation& work, int row_group,
                                         float* output_units) {
  using Item = PackItem<__half>;
  const int items = work.pack.channel_groups * work.pack.tap_slots.value();
  const auto item_at = [&](int index) {
    return Item(work.shape, work.plan, work.pack, row_group * items + index);
  };
  Item::Values values;
  const auto load = [&](const Item& item) {
    float units[Item::channels];
#pragma unroll
    for (int c = 0; c < Item::channels; ++c) {
      const LoadedValue gamma(work.norm.gamma, item.in_channel(c), 1);
      const LoadedValue beta(work.norm.beta, item.in_channel(c), 0);
      units[c] = power_of_two(input_unit_exponent(gamma.get(), beta.get()));
    }
    item.load(values);
    Item::change_each(values, [&](float value, int, int c) { return value * units[c]; });
  };

  // Downwards, so that `values` ends with the item that is packed first.
  const auto thread = static_cast<int>(threadIdx.x);
  float largest[Item::rows]{};
#pragma unroll 1
  for (int index = (items - 1) / compact_threads * compact_threads + thread; index >= 0;
       index -= compact_threads) {
    if (index >= items) continue;
    load(item_at(index));
#pragma unroll
    for (int i = 0; i < pack_item_values; ++i) {
      const int row = i / Item::channels;
      largest[row] = fmaxf(largest[row], fabsf(values[row][i % Item::channels]));
    }
  }

  __shared__ unsigned warps_largest[Item::rows][compact_threads / 32];
#pragma unroll
  for (int row = 0; row < Item::rows; ++row) {
    const unsigned bits = __reduce_max_sync(all_lanes, __float_as_uint(largest[row]));
    if (lane_index() == 0) warps_largest[row][thread / 32] = bits;
  }
  __syncthreads();
  float scales[Item::rows];
#pragma unroll
  for (int row = 0; row < Item::rows; ++row) {
    const unsigned bits =
        __reduce_max_sync(all_lanes, warps_largest[row][thread % (compact_threads / 32)]);
    const int exponent = output_unit_exponent(__uint_as_float(bits));
    scales[row] = power_of_two(-exponent);
    if (thread == 0) output_units[row_group * Item::rows + row] = power_of_two(exponent);
  }

#pragma unroll 1
  for (int index = thread; index < items; index += compact_threads) {
    const Item item = item_at(index);
    if (index != thread) load(item);
    Item::change_each(values, [&](float value, int row, int) { return value * scales[row]; });
    item.store(values, work.packed_weights);
  }
}

template <class Arch>
__global__ void __launch_bounds__(compact_threads)
    prepare_compact_kernel(const __grid_constant__ CompactPreparation work) {
  const auto block = static_cast<int>(blockIdx.x);
  const auto thread = static_cast<int>(threadIdx.x);
  prefetch_parameters(work.native, block * compact_threads + thread);
  await_inputs(work.native.norm);
  ptx::release_next_kernel();  // In this order: see await_inputs.
  if (const int row_groups = work.compact.pack.row_groups; block < row_groups) {
    pack_compact_rows(work.compact, block, work.output_units);
  } else {
    prepare_item<float, false, false>(work.native, (block - row_groups) * compact_threads + thread);
  }
}

template <class Arch>
void launch_prepare_compact(const CompactPreparation& work, const plan::Machine& machine,
                            const Context& context) {
  const int blocks = work.compact.pack.row_groups +
                     ceil_div(work.native.norm_items + work.native.pack.items, compact_threads);
  launch<Arch, prepare_compact_kernel<Arch>>(spread_grid<Arch>(blocks, compact_threads, machine),
                                             context, work);
}

}  // namespace atrous::cuda
