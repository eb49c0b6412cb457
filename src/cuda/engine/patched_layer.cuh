// A narrow layer of a batch of substitutions, on interleaved tensors. It reads each position from
// the sample's own patch or else from the shared reference, so no halo is ever written.
//
// A warp takes 32 positions of one sample. With each position's channels together, its operands go
// from memory straight to the matrix instruction's registers, 16 bytes at a time, at any dilation.
// For that, lane 4 g + q holds channels 4 q to 4 q + 3 of every 16, and the weights are staged to
// match.
#pragma once

#include "cuda/core/launch.cuh"
#include "cuda/engine/elements.cuh"
#include "engine_kernels.hpp"

namespace atrous::cuda::patched_layer {

using engine::PatchedLayer;
using std::int64_t;

inline constexpr int threads = 256;
inline constexpr int warps = threads / 32;
inline constexpr int blocks_per_multiprocessor = 2;
inline constexpr int tile_positions = 32;
inline constexpr int lane_rows = tile_positions / 8;
inline constexpr int group_channels = PatchedLayer::channel_multiple;
inline constexpr int max_groups = PatchedLayer::max_channels / group_channels;
inline constexpr int step_chunks = 2 * max_groups * 32;

struct Job {
  PatchedLayer layer;
  Divisor sample_tiles;
  Divisor in_channels;
  Divisor taps;
  int tiles;
};

__device__ inline int lane_channel() { return lane_index() % 4 * 4; }

/// One sample's view of an operand. Positions count from the first that the tile reads.
class Rows {
 public:
  __device__ Rows(const engine::PatchedRows& rows, int channels, int sample, int64_t shift,
                  int first)
      : channels_(channels) {
    const auto near = [&](int64_t position) {
      return static_cast<int>(min(max(position - first, int64_t{0}), int64_t{1} << 30));
    };
    const auto address = [&](const float* data, int64_t origin) {
      const int64_t offset = (first - origin) * channels + lane_channel();
      return reinterpret_cast<std::uintptr_t>(data) + offset * sizeof(float);
    };
    const int64_t reference_first = rows.reference_first - shift * rows.rate;
    patch_ = address(rows.patch + sample * rows.patch_length * channels, rows.patch_first);
    patch_first_ = near(max(rows.patch_first, rows.first));
    patch_end_ = near(min(rows.patch_first + rows.patch_length, rows.end));
    reference_ = address(rows.reference, reference_first);
    reference_first_ = near(max(reference_first, rows.first));
    reference_end_ = near(min(reference_first + rows.reference_length, rows.end));
  }

  /// This lane's four channels of a group, or zeros.
  [[nodiscard]] __device__ Words load(int position, int group) const {
    const bool is_patched = position >= patch_first_ && position < patch_end_;
    const bool is_known = position >= reference_first_ && position < reference_end_;
    const unsigned offset = (position * channels_ + group * group_channels) * sizeof(float);
    Words words{};
    ptx::load_cached_if(is_patched || is_known, (is_patched ? patch_ : reference_) + offset, words);
    return words;
  }

 private:
  std::uintptr_t patch_;
  std::uintptr_t reference_;
  int patch_first_;
  int patch_end_;
  int reference_first_;
  int reference_end_;
  int channels_;
};

/// A step is one tap of one group of inputs. It has a chunk for each lane and each 8 outputs.
template <class T>
__device__ void stage_weights(const Job& job, float* staged) {
  const Layer& layer = job.layer.layer;
  const int inputs = job.in_channels.value();
  const int count = static_cast<int>(layer.out_channels) * inputs * job.taps.value();
#pragma unroll 8
  for (int i = static_cast<int>(threadIdx.x); i < count; i += threads) {
    const auto [pair, tap] = job.taps.divide(i);
    const auto [output, input] = job.in_channels.divide(pair);
    const int step = (tap * inputs + input) / group_channels;
    const int octet = output / group_channels * 2 + output % 4 / 2;
    const int lane =
        (output % group_channels / 4 * 2 + output % 2) * 4 + input % group_channels / 4;
    const float weight =
        element_of<T>(load_bits(static_cast<const T*>(job.layer.weight.data) + i), 0);
    staged[(step * step_chunks + octet * 32 + lane) * 4 + input % 4] = ptx::round_to_tf32(weight);
  }
}

/// For each 16 positions and each 8 outputs.
using Sums = float[lane_rows / 2][2 * max_groups][4];

__device__ inline void multiply(const Layer& layer, const Words (&values)[lane_rows],
                                const Words* weights, Sums& sums) {
  const auto operand = [&](int row, int channel) {
    const float value = leaky_relu(layer.pre, element_of<float>(values[row], channel));
    return __float_as_uint(ptx::round_to_tf32(value));
  };
  Words operands[lane_rows / 2][2];
#pragma unroll
  for (int row = 0; row < lane_rows; row += 2) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      operands[row / 2][i / 2] = {
          {operand(row, i), operand(row + 1, i), operand(row, i + 1), operand(row + 1, i + 1)}};
    }
  }
#pragma unroll
  for (int octet = 0; octet < 2 * max_groups; ++octet) {
    if (octet % 2 == 0 && 8 * octet >= static_cast<int>(layer.out_channels)) break;
    const Words chunk = weights[int64_t{32} * octet];
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
#pragma unroll
      for (int half = 0; half < lane_rows / 2; ++half) {
        ptx::mma<float>(sums[half][octet], operands[half][i / 2], chunk.at[i], chunk.at[i + 1]);
      }
    }
  }
}

__device__ inline void convolve(const Job& job, const Rows& x, const Words* weights, Sums& sums) {
  const int groups = job.in_channels.value() / group_channels;
  int position = lane_index() / 4;
  int group = 0;
  Words next[lane_rows];
  const auto load_next = [&] {
#pragma unroll
    for (int row = 0; row < lane_rows; ++row) next[row] = x.load(position + 8 * row, group);
    if (++group < groups) return;
    group = 0;
    position += static_cast<int>(job.layer.layer.dilation);
  };
  load_next();
#pragma unroll 1
  for (int steps = groups * job.taps.value(); steps > 0; --steps, weights += step_chunks) {
    const Words values[lane_rows] = {next[0], next[1], next[2], next[3]};
    if (steps > 1) load_next();
    multiply(job.layer.layer, values, weights, sums);
  }
}

__device__ inline void finish(const PatchedLayer& job, const Rows& residual, const Words* biases,
                              const Sums& sums, int sample, int first) {
  const Layer& layer = job.layer;
  const int channels = static_cast<int>(layer.out_channels);
  const int lane_row = lane_index() / 4;
  float* const result = job.result + sample * job.result_stride +
                        int64_t{first + lane_row} * channels + lane_channel();
#pragma unroll
  for (int group = 0; group < max_groups; ++group) {
    if (group * group_channels >= channels) break;
    const Words bias = biases[4 * group + lane_index() % 4];
    Words addends[lane_rows];
#pragma unroll
    for (int row = 0; row < lane_rows; ++row) {
      addends[row] = residual.load(lane_row + 8 * row, group);
    }
#pragma unroll
    for (int row = 0; row < lane_rows; ++row) {
      const Words chunk = make_chunk<float>([&](int i) {
        const float sum = sums[row / 2][2 * group + i / 2][row % 2 * 2 + i % 2];
        const float mid = leaky_relu(layer.mid, sum + element_of<float>(bias, i));
        return leaky_relu(layer.post, mid + element_of<float>(addends[row], i));
      });
      if (first + lane_row + 8 * row < job.length) {
        const int offset = 8 * row * channels + group * group_channels;
        *reinterpret_cast<Words*>(result + offset) = chunk;
      }
    }
  }
}

template <class Arch>
__global__ void __launch_bounds__(threads, blocks_per_multiprocessor)
    kernel(const __grid_constant__ Job job) {
  extern __shared__ Words shared[];
  Words* const weights = shared + PatchedLayer::max_channels / 4;
  const PatchedLayer& layer = job.layer;
  const int outputs = static_cast<int>(layer.layer.out_channels);
  const int thread = static_cast<int>(threadIdx.x);
  ptx::await_previous_kernel();
  ptx::release_next_kernel();

  const LoadedValue bias(layer.bias, min(thread, outputs - 1), 0);
  auto* const staged = reinterpret_cast<float*>(weights);
  if (layer.weight.type == DataType::f32) stage_weights<float>(job, staged);
  if (layer.weight.type == DataType::f16) stage_weights<__half>(job, staged);
  if (layer.weight.type == DataType::bf16) stage_weights<__nv_bfloat16>(job, staged);
  if (thread < outputs) reinterpret_cast<float*>(shared)[thread] = bias.get();
  __syncthreads();

  for (int tile = static_cast<int>(blockIdx.x) * warps + warp_index(); tile < job.tiles;
       tile += static_cast<int>(gridDim.x) * warps) {
    const auto [sample, along] = job.sample_tiles.divide(tile);
    const int first = along * tile_positions;
    const int64_t shift = layer.changes[sample].shift;
    Sums sums = {};
    convolve(job, Rows(layer.x, job.in_channels.value(), sample, shift, first),
             weights + lane_index(), sums);
    finish(layer, Rows(layer.residual, outputs, sample, shift, first), shared, sums, sample, first);
  }
}

template <class Arch>
void run(const PatchedLayer& patched, const Context& context) {
  const Layer& layer = patched.layer;
  const int64_t sample_tiles = ceil_div(patched.length, tile_positions);
  if (patched.count * sample_tiles >= 1 << 25) throw Error("the tensor is too large");
  const Job job{.layer = patched,
                .sample_tiles = Divisor(static_cast<int>(sample_tiles)),
                .in_channels = Divisor(static_cast<int>(layer.in_channels)),
                .taps = Divisor(static_cast<int>(layer.kernel_size)),
                .tiles = static_cast<int>(patched.count * sample_tiles)};
  const int floats = PatchedLayer::max_channels * (1 + job.in_channels.value() * job.taps.value());
  const int most = blocks_per_multiprocessor * current_machine<Arch>(context).multiprocessors;
  launch<Arch, kernel<Arch>>(
      {std::min(ceil_div(job.tiles, warps), most), threads, floats * int{sizeof(float)}}, context,
      job);
}

}  // namespace atrous::cuda::patched_layer
