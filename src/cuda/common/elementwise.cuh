// output = f(first, second), element by element. The output may be either input.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/segments.cuh"

namespace atrous::cuda {

/// f(activation's output, its gradient)
struct ActivationGradient {
  float slope;

  __device__ auto for_channel(int /*channel*/) const {
    return [slope = slope](float value, float gradient) {
      return slope == 0 ? relu_gradient(value, gradient) : leaky_gradient(value, gradient, slope);
    };
  }
};

/// f(x, dx so far)
struct StatisticsGradient {
  const ChannelNorm* norms;
  const float* mean_gradients;
  int channels;

  __device__ auto for_channel(int channel) const {
    const ChannelNorm norm = norms[channel];
    const float offset = norm.scale * mean_gradients[channel];
    const float factor = norm.scale * norm.inv_std * mean_gradients[channels + channel];
    return [=](float x, float dx) { return dx - fmaf(x - norm.mean, factor, offset); };
  }
};

inline constexpr int elementwise_warps = 8;
inline constexpr int elementwise_lane_chunks = 4;

template <class Function>
struct ElementwiseParams {
  Function function;
  Signal inputs[2];
  MutableSignal output;
  SegmentPlan segments;
  Divisor per_row;
  Divisor channels;
  int segment_count;
};

template <class Arch, class T, class Function>
__global__ void __launch_bounds__(32 * elementwise_warps, 3)
    elementwise_kernel(const __grid_constant__ ElementwiseParams<Function> params) {
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  // Backwards, as the previous kernel left the end in the L2 cache.
  const int index = params.segment_count - 1 -
                    static_cast<int>(blockIdx.x * elementwise_warps + threadIdx.x / 32);
  if (index < 0) return;
  const auto [row, along] = params.per_row.divide(index);
  const auto [sample, channel] = params.channels.divide(row);
  T* output = row_of<T>(params.output, sample, channel);
  const Segment<T> segment(params.segments, along, output);

  Words chunks[elementwise_lane_chunks][2];
  float edges[2];
#pragma unroll
  for (int s = 0; s < 2; ++s) {
    const T* input = row_of<T>(params.inputs[s], sample, channel);
    const auto load_chunks = [&](auto load) {
#pragma unroll
      for (int i = 0; i < elementwise_lane_chunks; ++i) {
        if (segment.has_chunk(i)) chunks[i][s] = load(input + segment.chunk(i));
      }
    };
    if (misalignment(input) == misalignment(output)) {
      load_chunks([](const T* at) { return *reinterpret_cast<const Words*>(at); });
    } else {
      load_chunks([](const T* at) { return gather_chunk(at); });
    }
    if (segment.has_edge()) edges[s] = static_cast<float>(input[segment.edge()]);
  }

  const auto function = params.function.for_channel(channel);
#pragma unroll
  for (int i = 0; i < elementwise_lane_chunks; ++i) {
    if (!segment.has_chunk(i)) break;
    *reinterpret_cast<Words*>(output + segment.chunk(i)) = make_chunk<T>([&](int e) {
      return function(element_of<T>(chunks[i][0], e), element_of<T>(chunks[i][1], e));
    });
  }
  if (segment.has_edge()) output[segment.edge()] = static_cast<T>(function(edges[0], edges[1]));
}

template <class Arch, class T, class Function>
void launch_elementwise(const Extent& extent, const Function& function, Signal first, Signal second,
                        MutableSignal output, const Context& context) {
  const SegmentPlan segments(extent.length, chunk_elements<T>, 32 * elementwise_lane_chunks);
  const std::int64_t count = extent.batch * extent.channels * segments.per_row;
  if (count > std::numeric_limits<int>::max() / 2) throw Error("the tensor is too large");
  launch<Arch, elementwise_kernel<Arch, T, Function>>(
      {ceil_div(count, elementwise_warps), 32 * elementwise_warps}, context,
      ElementwiseParams<Function>{function,
                                  {first, second},
                                  output,
                                  segments,
                                  Divisor(segments.per_row),
                                  Divisor(static_cast<int>(extent.channels)),
                                  static_cast<int>(count)});
}

}  // namespace atrous::cuda
