// What the shared kernels use on Hopper: wgmma, the copy engine and uneven register budgets.
#pragma once

#include "cuda/core/tiles.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "plan/conv_plan.hpp"

namespace atrous::cuda::sm90 {

struct Arch {
  static constexpr bool is_hopper = true;

  template <int ConsumerRegisters>
  __device__ static void become_consumer() {
    static_assert(ConsumerRegisters % 8 == 0 && 256 - ConsumerRegisters >= 24,
                  "setmaxnreg's range");
    ptx::grow_registers<ConsumerRegisters>();
  }
  template <int ConsumerRegisters>
  __device__ static void become_producer() {
    ptx::shrink_registers<256 - ConsumerRegisters>();
  }

  __device__ static void request_packed(SharedAddress to, const Words* from, int bytes,
                                        SharedAddress full_barrier) {
    if (lane_index() == 0) ptx::copy_bulk(to, from, bytes, full_barrier);
  }

  /// Left alone, the two warpgroups fall into step, and the tensor cores idle while both finish.
  __device__ static void await_turn(int worker) {
    ptx::sync_threads(turn_barriers + worker, consumer_threads);
  }
  __device__ static void end_turn_if(bool condition, int worker) {
    ptx::arrive_threads_if(condition, turn_barriers + 1 - worker, consumer_threads);
  }
  __device__ static void begin_turns(int warp) { end_turn_if(warp >= 4, 1); }
  __device__ static void sync_worker(int worker) {
    ptx::sync_threads(worker_barriers + worker, consumer_threads / 2);
  }

  struct Waits {
    __device__ static void await_all_but_last() { ptx::wgmma_wait<1>(); }

    template <int Fragments, int Count>
    __device__ static void await_all(float (&sums)[Fragments][Count]) {
      ptx::wgmma_wait<0>();
#pragma unroll
      for (auto& fragment : sums) ptx::pin(fragment);
    }
  };

  /// Loading the weights into registers first would be 9% slower.
  struct SharedOperands {
    /// An operand is half of a descriptor. Adding `row_step` moves it on by a chunk.
    static constexpr int row_step = 1;
    __device__ static unsigned weights_operand(PackedWeights weights, int plane_bytes) {
      return ptx::matrix_start(weights.start, plane_bytes);
    }
    __device__ static unsigned input_operand(Plane plane, int plane_bytes) {
      return ptx::matrix_start(plane.start, plane_bytes);
    }
  };

  /// A warpgroup multiplies 64 rows of weights by `Columns` positions.
  template <class T, int Columns, bool TransposedWeights>
  struct ConvEngine : Waits, SharedOperands {
    static constexpr int warps = 4;
    static constexpr int rows = 64;
    static constexpr int fragments = 1;
    /// No one instruction may need more registers than the block starts with, whatever
    /// setmaxnreg gives later, so 256 columns take two. A narrow tile needs only the first.
    static constexpr int narrow_columns = Columns == 256 ? 128 : 0;

    template <bool Narrow>
    __device__ static void multiply(float (&sums)[1][Columns / 2], unsigned weights,
                                    unsigned input) {
      constexpr int width = narrow_columns > 0 ? narrow_columns : Columns;
      auto& parts = reinterpret_cast<float (&)[Columns / width][width / 2]>(sums);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < (Narrow ? 1 : Columns / width); ++i) {
        ptx::wgmma<T, TransposedWeights>(parts[i], ptx::matrix_descriptor(weights, 128),
                                         ptx::matrix_descriptor(input + i * width, 128));
      }
      ptx::wgmma_commit();
    }
  };

  /// A warpgroup multiplies a swapped tile's positions, 64 at a time, by its channels' weights.
  template <class T>
  struct SwappedEngine : Waits, SharedOperands {
    static constexpr int warps = 4;
    static constexpr int fragments = plan::swapped_positions / 64;
    static_assert(64 * fragments == plan::swapped_positions);

    __device__ static void multiply(float (&sums)[fragments][plan::swapped_channels / 2],
                                    unsigned input, unsigned weights) {
      ptx::wgmma_fence();
#pragma unroll
      for (int f = 0; f < fragments; ++f) {
        ptx::wgmma_transposing_b<T>(sums[f], ptx::matrix_descriptor(input + 64 * f, 128),
                                    ptx::matrix_descriptor(weights, 128));
      }
      ptx::wgmma_commit();
    }
  };

  /// A warp multiplies fragments of activations, from registers, by the bands of dy.
  template <class T>
  struct GradientEngine : Waits {
    template <int Fragments, int Count>
    __device__ static void multiply(float (&sums)[Fragments][Count],
                                    const Words (&activations)[Fragments], Band bands,
                                    int band_bytes) {
      const std::uint64_t dy = ptx::matrix_descriptor(
          ptx::matrix_start(bands.start, plan::band_offset(0, 1)), band_bytes);
      ptx::wgmma_fence();
#pragma unroll
      for (int f = 0; f < Fragments; ++f) ptx::wgmma<T>(sums[f], activations[f].at, dy);
      ptx::wgmma_commit();
    }
  };
};

}  // namespace atrous::cuda::sm90
