// output = f(first, second), element by element. The output may be either input.
#pragma once

#include "cuda/core/launch.cuh"
#include "cuda/pointwise/segments.cuh"

namespace atrous::cuda {

// A Function's `Channel` is what it loads for a channel, and makes f.

/// f(the activation's value at one end, its output's gradient)
struct ActivationGradient {
  Activation activation;
  ActivationEnd end;

  struct Channel {
    __device__ void load(const ActivationGradient& /*function*/, int /*channel*/) {}
    __device__ auto bind(const ActivationGradient& function) const {
      return [function](float value, float dy) {
        return with_activation(function.activation, [&](auto definition) {
          return gradient_at(function.end, definition, value, dy);
        });
      };
    }
  };
};

/// f(x, dx so far)
struct StatisticsGradient {
  const ChannelNorm* norms;
  const float* mean_gradients;
  int channels;

  struct Channel {
    float mean = 0;
    float scale = 0;
    float inv_std = 0;
    float means[2]{};

    __device__ void load(const StatisticsGradient& function, int channel) {
      mean = function.norms[channel].mean;
      scale = function.norms[channel].scale;
      inv_std = function.norms[channel].inv_std;
      means[0] = function.mean_gradients[channel];
      means[1] = function.mean_gradients[function.channels + channel];
    }
    __device__ auto bind(const StatisticsGradient& /*function*/) const {
      return [mean = mean, offset = scale * means[0], factor = scale * inv_std * means[1]](
                 float x, float dx) { return dx - fmaf(x - mean, factor, offset); };
    }
  };
};

inline constexpr int elementwise_warps = 8;
inline constexpr int elementwise_lane_chunks = 4;

/// The work comes in items: a segment of a row for a warp.
template <class Function>
struct ElementwiseJob {
  Function function{};
  Signal inputs[2];
  MutableSignal output;
  bool inputs_match = false;  // Their rows meet 16-byte boundaries as the output's do.
  SegmentPlan segments{1, 1, 1};
  Divisor per_row;
  Divisor channels;
  int items = 0;
};

template <class T, class Function>
ElementwiseJob<Function> elementwise_job(const Extent& extent, const Function& function,
                                         Signal first, Signal second, MutableSignal output,
                                         int lane_chunks = elementwise_lane_chunks) {
  const SegmentPlan segments(extent.length, chunk_elements<T>, 32 * lane_chunks);
  const std::int64_t items = extent.batch * extent.channels * segments.per_row;
  if (items > std::numeric_limits<int>::max() / 2) throw Error("the tensor is too large");
  return {function,
          {first, second},
          output,
          are_aligned_alike<T>(first, output) && are_aligned_alike<T>(second, output),
          segments,
          Divisor(segments.per_row),
          Divisor(static_cast<int>(extent.channels)),
          static_cast<int>(items)};
}

/// Between `load` and `finish`, the warp is free for other work.
template <class T, int LaneChunks, class Function>
class ElementwiseItem {
 public:
  /// Items go backwards, as the previous kernel left the end in the L2 cache.
  template <bool InputsMatch>
  __device__ void load(const ElementwiseJob<Function>& job, int item) {
    const auto [stretch, channel] = job.channels.divide(job.items - 1 - item);
    const auto [sample, along] = job.per_row.divide(stretch);
    output_ = row_of<T>(job.output, sample, channel);
    segment_ = Segment<T>(job.segments, along, output_);
    channel_.load(job.function, channel);
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      const T* input = row_of<T>(job.inputs[s], sample, channel);
#pragma unroll
      for (int i = 0; i < LaneChunks; ++i) {
        if constexpr (InputsMatch) {
          ptx::load_cached_if(segment_.has_chunk(i),
                              reinterpret_cast<std::uintptr_t>(input + segment_.chunk(i)),
                              chunks_[i][s]);
        } else if (segment_.has_chunk(i)) {
          chunks_[i][s] = gather_chunk(input + segment_.chunk(i));
        }
      }
      ptx::load_global_if<sizeof(T)>(segment_.has_edge(),
                                     reinterpret_cast<std::uintptr_t>(input + segment_.edge()),
                                     edges_[s]);
    }
  }

  __device__ void finish(const ElementwiseJob<Function>& job) const {
    const auto function = channel_.bind(job.function);
#pragma unroll
    for (int i = 0; i < LaneChunks; ++i) {
      if (!segment_.has_chunk(i)) break;
      *reinterpret_cast<Words*>(output_ + segment_.chunk(i)) = make_chunk<T>([&](int e) {
        return function(element_of<T>(chunks_[i][0], e), element_of<T>(chunks_[i][1], e));
      });
    }
    if (!segment_.has_edge()) return;
    output_[segment_.edge()] =
        static_cast<T>(function(element_of<T>(edges_[0], 0), element_of<T>(edges_[1], 0)));
  }

 private:
  T* output_ = nullptr;
  Segment<T> segment_;
  typename Function::Channel channel_;
  Words chunks_[LaneChunks][2]{};
  std::uint32_t edges_[2]{};
};

template <class Arch, class T, class Function>
__global__ void __launch_bounds__(32 * elementwise_warps, 3)
    elementwise_kernel(const __grid_constant__ ElementwiseJob<Function> job) {
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  const auto index = static_cast<int>(blockIdx.x * elementwise_warps + threadIdx.x / 32);
  if (index >= job.items) return;
  ElementwiseItem<T, elementwise_lane_chunks, Function> item;
  if (job.inputs_match) {
    item.template load<true>(job, index);
  } else {
    item.template load<false>(job, index);
  }
  item.finish(job);
}

template <class Arch, class T, class Function>
void launch_elementwise(const ElementwiseJob<Function>& job, const Context& context) {
  launch<Arch, elementwise_kernel<Arch, T, Function>>(
      {ceil_div(job.items, elementwise_warps), 32 * elementwise_warps}, context, job);
}

}  // namespace atrous::cuda
