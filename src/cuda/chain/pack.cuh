// Packs the weights of many layers in one launch. A block takes one channel of one layer.
#pragma once

#include "cuda/chain/range.cuh"
#include "cuda/core/parameter.cuh"
#include "norm_math.hpp"

namespace atrous::cuda::chains {

/// A Packing, small enough for a whole network to fit a launch's parameters.
struct PackedLayer {
  enum Part : std::uint8_t { weight, bias, gamma, beta, running_mean, running_var, parts };

  const void* data[parts];
  std::byte* packed;
  double eps;
  DataType types[parts];
  std::uint8_t in_channels;
  std::uint8_t out_channels;
  std::uint8_t fold;
  std::uint8_t levels;
  std::uint16_t kernel_size;
  std::uint16_t spacing;

  [[nodiscard]] __device__ Array array(Part part) const { return {data[part], types[part]}; }
  [[nodiscard]] __device__ WeightLayout layout() const {
    return {.fold = fold,
            .taps = ceil_div(kernel_size, levels),
            .spacing = spacing,
            .slices = WeightLayout::slices_of(in_channels),
            .kernel_size = kernel_size,
            .levels = levels};
  }
  [[nodiscard]] __device__ bool has_norm() const { return data[running_mean] != nullptr; }
};

struct PackJob {
  static constexpr int max_layers = 50;
  Divisor layer_rows;  ///< The most of any layer.
  PackedLayer layers[max_layers];
};
static_assert(sizeof(PackJob) <= 4096);

/// The size that the norm gives a channel, as a power of two. Trained norms differ by far more than
/// fp16's range, so this moves from the operand to the weights.
__device__ inline float unit_of(float gamma, float beta) {
  const int exponent = exponent_of(__float_as_uint(fabsf(gamma) + fabsf(beta)));
  return power_of_two(min(max(exponent, least_exponent), greatest_exponent));
}

__device__ inline float unit_of(const PackedLayer& layer, int channel) {
  if (!layer.has_norm() || channel >= layer.in_channels) return 1;
  const Parameter gamma(layer.array(PackedLayer::gamma), channel);
  const Parameter beta(layer.array(PackedLayer::beta), channel);
  return unit_of(gamma.value(1), beta.value());
}

__device__ inline void write_norm(const PackedLayer& layer, int channel, Channel& entry) {
  ChannelNorm norm{.mean = 0, .scale = 1, .shift = 0};
  float unit = 1;
  if (layer.has_norm() && channel < layer.in_channels) {
    const Parameter gamma(layer.array(PackedLayer::gamma), channel);
    const Parameter beta(layer.array(PackedLayer::beta), channel);
    const Parameter mean(layer.array(PackedLayer::running_mean), channel);
    const Parameter variance(layer.array(PackedLayer::running_var), channel);
    unit = unit_of(gamma.value(1), beta.value());
    norm = make_channel_norm(mean.value(), variance.value(), layer.eps, gamma.value(1) / unit,
                             beta.value() / unit);
  }
  entry.mean = norm.mean;
  entry.scale = norm.scale;
  entry.shift = norm.shift;
  entry.unit = unit;
}

/// Scales and writes one row's weights. The block synchronises in here.
template <class T>
__device__ HalfScale pack_row(const PackedLayer& layer, int row, const float* units) {
  __shared__ unsigned largest_of_warp[warps];
  const WeightLayout layout = layer.layout();
  const T* const weights = static_cast<const T*>(layer.data[PackedLayer::weight]);

  const int level = row / layer.out_channels;
  const int output = row % layer.out_channels;

  // An item is 8 input channels of a block. No branch parts their loads.
  const int octets = 2 * layout.slices;
  const auto for_each_item = [&](auto visit) {
    for (int item = static_cast<int>(threadIdx.x); item < layout.blocks() * octets;
         item += threads) {
      const int block = item / octets;
      const int first = item % octets * 8;
      const int tap = layout.tap_of(block, level);
      const int channels = tap < 0 ? 0 : layer.in_channels - first;
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int index = (output * layer.in_channels + first + i) * layout.kernel_size + tap;
        values[i] = element_of<T>(load_bits(weights + (i < channels ? index : 0)), 0);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = i < channels ? values[i] * units[first + i] : 0;
      visit(layout.byte_of(block, row, first / 8), values);
    }
  };

  unsigned largest = 0;
  for_each_item([&](int /*byte*/, const float (&values)[8]) {
    for (const float value : values) largest = max(largest, __float_as_uint(value) & 0x7fffffffU);
  });
  largest = __reduce_max_sync(all_lanes, largest);
  if (lane_index() == 0) largest_of_warp[threadIdx.x / 32] = largest;
  __syncthreads();
  const HalfScale scale(__reduce_max_sync(all_lanes, largest_of_warp[threadIdx.x % warps]));
  for_each_item([&](int byte, const float (&values)[8]) {
    *reinterpret_cast<Words*>(layer.packed + channel_table_bytes + byte) =
        make_chunk<__half>([&](int i) { return values[i] * scale.factor(); });
  });
  return scale;
}

template <class Arch>
__global__ void __launch_bounds__(threads, 10) pack_kernel(const __grid_constant__ PackJob job) {
  __shared__ float units[rows];
  const auto [index, row] = job.layer_rows.divide(static_cast<int>(blockIdx.x));
  const PackedLayer& layer = job.layers[index];
  const int thread = static_cast<int>(threadIdx.x);
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  if (row >= rows / layer.fold) return;

  // Other warps fetch the norm and the bias meanwhile.
  Channel& entry = reinterpret_cast<Channel*>(layer.packed)[row];
  if (thread < rows) {
    units[thread] = unit_of(layer, thread);
  } else if (thread == rows) {
    write_norm(layer, row, entry);
  } else if (thread == rows + 32) {
    entry.bias =
        row < layer.out_channels ? Parameter(layer.array(PackedLayer::bias), row).value() : 0;
  }
  __syncthreads();
  visit_type(layer.types[PackedLayer::weight], [&]<class T>(T) {
    const HalfScale scale = pack_row<T>(layer, row, units);
    if (thread == 0) entry.weight_unit = scale.is_valid() ? scale.unit() : NAN;
  });
}

}  // namespace atrous::cuda::chains
