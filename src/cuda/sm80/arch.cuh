// What the shared kernels use from compute capability 8.0 on: mma.sync and cp.async.
#pragma once

#include "cuda/core/tiles.cuh"

namespace atrous::cuda::sm80 {

struct Arch {
  static constexpr bool is_hopper = false;

  template <int ConsumerRegisters>
  __device__ static void become_consumer() {}
  template <int ConsumerRegisters>
  __device__ static void become_producer() {}

  __device__ static void request_packed(SharedAddress to, const Words* from, int bytes,
                                        SharedAddress /*full_barrier*/) {
    for (int chunk = lane_index(); chunk * plan::chunk_bytes < bytes; chunk += 32) {
      ptx::copy_async(to + chunk * plan::chunk_bytes, from + chunk);
    }
  }

  __device__ static void await_turn(int /*worker*/) {}
  __device__ static void end_turn_if(bool /*condition*/, int /*worker*/) {}
  __device__ static void begin_turns(int /*warp*/) {}

  struct Waits {
    __device__ static void await_all_but_last() {}
    template <class Sums>
    __device__ static void await_all(Sums& /*sums*/) {}
  };

  /// Where this lane reads its first columns. Eight are adjacent chunks, as in a wgmma descriptor.
  __device__ static SharedAddress lane_columns(unsigned lane, SharedAddress columns,
                                               int depth_stride, int eight_columns_stride) {
    return columns + lane % 8 * plan::chunk_bytes + lane / 8 % 2 * depth_stride +
           lane / 16 * eight_columns_stride;
  }

  /// sums += rows * columns, the latter from `lane_columns`.
  template <class T, int Fragments, int Count>
  __device__ static void multiply_fragments(float (&sums)[Fragments][Count],
                                            const Words (&rows)[Fragments], SharedAddress columns,
                                            int eight_columns_stride) {
#pragma unroll
    for (int block = 0; block < Count / 4; block += 2) {
      const Words b = ptx::load_matrices<false>(columns + block * eight_columns_stride);
#pragma unroll
      for (int f = 0; f < Fragments; ++f) {
        ptx::mma<T>(sums[f] + 4 * block, rows[f], b.at[0], b.at[1]);
        ptx::mma<T>(sums[f] + 4 * block + 4, rows[f], b.at[2], b.at[3]);
      }
    }
  }

  /// A warp multiplies 32 rows of weights by `Columns` positions.
  template <class T, int Columns, bool TransposedWeights>
  struct ConvEngine : Waits {
    static_assert(!TransposedWeights);
    static constexpr int warps = 1;
    static constexpr int rows = 32;
    static constexpr int fragments = 2;
    static constexpr int narrow_columns = 0;

    /// An operand is the address that this lane reads. Adding `row_step` moves it on by a chunk.
    static constexpr int row_step = plan::chunk_bytes;
    __device__ static unsigned weights_operand(PackedWeights weights, int plane_bytes) {
      const unsigned lane = lane_index();
      return weights.start + lane % 16 * plan::chunk_bytes + lane / 16 * plane_bytes;
    }
    __device__ static unsigned input_operand(Plane plane, int plane_bytes) {
      return lane_columns(lane_index(), plane.start, plane_bytes, 8 * plan::chunk_bytes);
    }

    template <bool Narrow>
    __device__ static void multiply(float (&sums)[fragments][Columns / 2], unsigned weights,
                                    unsigned input) {
      const Words fragment_rows[fragments] = {
          ptx::load_matrices<false>(weights),
          ptx::load_matrices<false>(weights + 16 * plan::chunk_bytes)};
      multiply_fragments<T>(sums, fragment_rows, input, 8 * plan::chunk_bytes);
    }
  };

  /// A warp multiplies fragments of activations by the bands of dy.
  template <class T>
  struct GradientEngine : Waits {
    template <int Fragments, int Count>
    __device__ static void multiply(float (&sums)[Fragments][Count],
                                    const Words (&activations)[Fragments], Band bands,
                                    int band_bytes) {
      multiply_fragments<T>(
          sums, activations,
          lane_columns(lane_index(), bands.start, plan::band_offset(0, 1), band_bytes), band_bytes);
    }
  };
};

}  // namespace atrous::cuda::sm80
