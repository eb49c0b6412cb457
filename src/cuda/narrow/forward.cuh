// The forward pass, which also sums its results and their squares for the next norm.
#pragma once

#include "cuda/narrow/shared.cuh"
#include "training/narrow_kernels.hpp"

namespace atrous::cuda::narrows {

struct ForwardJob {
  Tiling tiling;
  int in_channels;
  int out_channels;
  Activation activation;
  Rows x;
  Rows residual;
  Rows y;
  Prepared prepared;
  MomentSums* y_sums;
};

/// In fp32 around the first value, which is stable however large the mean, and then in fp64.
__device__ inline void add_to_sums(Values values, const Part& part, MomentSums& total) {
  const float pivot = part.has(0) ? values.at[0] : 0;
  int count = lane_values;
  if (!part.is_whole()) {
    part.fill_outside(values, pivot);
    unrolled<lane_values>([&](int i) { count -= part.has(i) ? 0 : 1; });
  }
  float sum = 0;
  float squares = 0;
  for (const float value : values.at) {
    sum += value - pivot;
    squares = fmaf(value - pivot, value - pivot, squares);
  }
  const double pivots = static_cast<double>(pivot) * count;
  total.values += pivots + sum;
  total.squares += squares + pivot * (pivots + 2.0 * sum);
}

template <class Arch>
__global__ void __launch_bounds__(threads, most_sharing)
    forward_kernel(const __grid_constant__ ForwardJob job) {
  const Tiling& tiling = job.tiling;
  const Shared shared(tiling);
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  shared.start_filling(job.prepared);

  const auto await_x = [&] {
    tiling.slots == 1 ? ptx::await_copies<0>() : ptx::await_copies<max_slots - 1>();
  };
  MomentSums total{};
  for_each_run(tiling, [&](const Run& run) {
    const Run reach = reach_of(tiling, run);
    const auto part_of_x = [&](int first) {
      return Part(reach, first + tiling.ahead, job.in_channels);
    };
    const auto request_x = [&](int slot, int first) {
      if (first < run.end) shared.start_loading(slot, job.x, part_of_x(first));
      ptx::commit_copies();
    };
    const int start = run.first - tiling.halo;
#pragma unroll 1
    for (int slot = 0; slot < tiling.slots; ++slot) request_x(slot, start + slot * tile_positions);
    await_x();
    __syncthreads();

    // The steps before the run's first position only stage the halo.
#pragma unroll 1
    for (int first = start, slot = 0; first < run.end;
         first += tile_positions, slot = slot + 1 < tiling.slots ? slot + 1 : 0) {
      await_x();
      shared.stage(activated(shared.loaded(slot), shared.terms().window[lane_channel()],
                             job.activation, part_of_x(first)),
                   tiling.halo + min(first - run.first, 0));
      if (first >= run.first) Shared::await_operands();
      const Part part(run, first, job.out_channels);
      const Values residual = part.load(job.residual);
      request_x(slot, first + tiling.slots * tile_positions);
      if (first < run.first) continue;

      TileSums sums = {};
      shared.convolve(sums, run.end - first);
      Values y = shared.exchange(sums, first + tile_positions < run.end);
      const ResultTerms unscale = shared.terms().results[lane_channel()];
      unrolled<lane_values>([&](int i) { y.at[i] = unscale(y.at[i]) + residual.at[i]; });
      part.store(y, job.y);
      add_to_sums(y, part, total);
    }
  });
  shared.store_share(total, job.y_sums, [](MomentSums a, MomentSums b) {
    return MomentSums{a.values + b.values, a.squares + b.squares};
  });
}

}  // namespace atrous::cuda::narrows
