// Packs the weights of many layers in one launch.
#pragma once

#include "cuda/wide/values.cuh"

namespace atrous::cuda::wides {

/// A warp takes 8 neighbouring taps or planes of 16 output channels, so that it reads whole lines.
struct PackJob {
  static constexpr int max_layers = 40;
  static constexpr int threads = 256;
  static constexpr int warp_outputs = 16;
  static constexpr int warp_chunks = 8;

  DataType type;
  std::byte* zeros;
  int end_blocks[max_layers];
  Packing layers[max_layers];

  /// Of one output channel.
  static constexpr std::int64_t chunks_of(const Packing& layer) {
    return std::int64_t{2} * layer.layout.pairs * layer.kernel_size;
  }
  static constexpr std::int64_t blocks_of(const Packing& layer) {
    return ceil_div(
        ceil_div(chunks_of(layer), warp_chunks) * ceil_div(layer.layout.out_channels, warp_outputs),
        threads / 32);
  }
};

template <class T, class Source>
__device__ __forceinline__ void pack_chunks(const Packing& layer, int first_output, int plane,
                                            int tap) {
  constexpr int per_chunk = atrous::cuda::chunk_elements<T>;
  constexpr int turns = PackJob::warp_outputs / 4;
  const Packing::Place place = layer.place_of(tap);
  if (!layer.has(place)) return;
  const std::int64_t input_stride = layer.source_of(0, 1, 0);
  const int inputs = layer.layout.in_channels - plane * per_chunk;
  std::uint32_t bits[turns][per_chunk] = {};
  unrolled<turns>([&](int turn) {
    const int output = first_output + 4 * turn;
    const Source* const first = static_cast<const Source*>(layer.weight.data) +
                                layer.source_of(output, plane * per_chunk, tap);
    unrolled<per_chunk>([&](int i) {
      if (i < inputs && output < layer.layout.out_channels)
        bits[turn][i] = load_bits(first + i * input_stride);
    });
  });
  unrolled<turns>([&](int turn) {
    const int output = first_output + 4 * turn;
    if (output >= layer.layout.out_channels) return;
    *reinterpret_cast<Words*>(layer.chunk_of(output, plane, place)) = make_chunk<T>([&](int i) {
      const float weight = element_of<Source>(bits[turn][i], 0);
      return sizeof(T) == 4 ? ptx::round_to_tf32(weight) : weight;
    });
  });
}

template <class Arch>
__global__ void __launch_bounds__(PackJob::threads)
    pack_kernel(const __grid_constant__ PackJob job) {
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  const auto block = static_cast<int>(blockIdx.x);
  for (auto i = static_cast<int>(threadIdx.x); block == 0 && i < zero_bytes / chunk_bytes;
       i += PackJob::threads) {
    reinterpret_cast<Words*>(job.zeros)[i] = {};
  }
  int index = 0;
  while (block >= job.end_blocks[index]) ++index;
  const Packing& layer = job.layers[index];
  const int warp =
      (block - (index == 0 ? 0 : job.end_blocks[index - 1])) * (PackJob::threads / 32) +
      warp_index();
  const auto chunks = static_cast<int>(PackJob::chunks_of(layer));
  const int output_warps = ceil_div(chunks, PackJob::warp_chunks);
  const int chunk = warp % output_warps * PackJob::warp_chunks + lane_index() % 8;
  const int first_output = warp / output_warps * PackJob::warp_outputs + lane_index() / 8;
  if (chunk >= chunks) return;
  visit_type(job.type, [&]<class T>(T) {
    visit_type(layer.weight.type, [&]<class Source>(Source) {
      pack_chunks<T, Source>(layer, first_output, chunk / layer.kernel_size,
                             chunk % layer.kernel_size);
    });
  });
}

}  // namespace atrous::cuda::wides
