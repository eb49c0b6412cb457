// Takes derived weights' gradients back to their source. With a thread to a filter, as the job's
// items are, a warp's stores would be scattered. Here neighbouring threads write neighbours.
#pragma once

#include "cuda/pass/steps.cuh"
#include "cuda/training/lanes.cuh"
#include "training/jobs/items.hpp"

namespace atrous::cuda {

/// A row is the weights to move at one index of the source's first dimension.
struct DerivationGradientLaunch {
  static constexpr int threads = 256;
  static constexpr int thread_weights = 4;

  training::DerivationGradient job;
  int row_length;
  Divisor row_blocks;
  Divisor phases;
  Divisor taps;
};

__global__ void __launch_bounds__(DerivationGradientLaunch::threads)
    derivation_gradient_kernel(const __grid_constant__ DerivationGradientLaunch launch) {
  constexpr int threads = DerivationGradientLaunch::threads;
  constexpr int count = DerivationGradientLaunch::thread_weights;
  const training::DerivationGradient& job = launch.job;
  const pass::Derivation& layer = job.derivation;
  const auto [row, block] = launch.row_blocks.divide(static_cast<int>(blockIdx.x));
  const int first = block * threads * count + static_cast<int>(threadIdx.x);
  const std::int64_t columns = layer.is_transposed ? layer.out_channels : layer.in_channels;
  passes::await_and_release();

  float values[count];
  std::int64_t targets[count];
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const auto [step, phase] = launch.phases.divide(first + i * threads);
    const auto [column, tap] = launch.taps.divide(step);
    const std::int64_t start = layer.is_transposed ? job.derived_start(column, row, phase)
                                                   : job.derived_start(row, column, phase);
    const bool exists = first + i * threads < launch.row_length;
    values[i] = exists ? job.derived_dweight[start + job.turned(tap)] : 0;
    targets[i] = (row * columns + column) * layer.kernel_size + tap * layer.period +
                 layer.first_phase + phase;
  }
#pragma unroll
  for (int i = 0; i < count; ++i) {
    if (first + i * threads < launch.row_length) store_value(job.dweight, targets[i], values[i]);
  }

  for (std::int64_t out = std::int64_t{blockIdx.x} * threads + threadIdx.x;
       out < layer.out_channels; out += std::int64_t{gridDim.x} * threads) {
    job.sum_bias<Scalars>(out);
  }
}

inline void launch_derivation_gradient(const training::DerivationGradient& job, Backend backend,
                                       const Context& context) {
  using Launch = DerivationGradientLaunch;
  using passes::to_int;
  const pass::Derivation& layer = job.derivation;
  const std::int64_t rows = layer.is_transposed ? layer.in_channels : layer.out_channels;
  const int row_length = to_int(job.items / rows * layer.phases * layer.taps);
  const int row_blocks = ceil_div(row_length, Launch::threads * Launch::thread_weights);
  const bool moves_weights = job.dweight.data != nullptr;
  const std::int64_t blocks =
      moves_weights ? rows * row_blocks : ceil_div(layer.out_channels, Launch::threads);
  passes::launch_pass<derivation_gradient_kernel>(
      {to_int(blocks), Launch::threads}, backend, context,
      Launch{job, moves_weights ? row_length : 0, Divisor(row_blocks),
             Divisor(to_int(layer.phases)), Divisor(to_int(layer.taps))});
}

}  // namespace atrous::cuda
