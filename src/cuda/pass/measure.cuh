// The moments of whole rows: a group's, or a channel's in all samples. Quads start at position 0
// wherever a row lies, so that the order of each sum follows from the shape alone.
#pragma once

#include "cuda/pass/powers.cuh"
#include "cuda/pass/steps.cuh"

namespace atrous::cuda::passes {

/// Turns the sums of a set's tiles into its moments.
struct Total {
  Powers* parts;
  int count;  ///< For each set.
  float eps;
  double inverse_size;
  pass::Moments* moments;
};

struct MeasureJob {
  Tiling tiling;
  Total total;
  pass::Values values;
};

__global__ void __launch_bounds__(max_threads, 3)
    measure_kernel(const __grid_constant__ MeasureJob job) {
  const Tiling& tiling = job.tiling;
  const pass::Values& values = job.values;
  const Share share = tiling.share(blockIdx.x, threadIdx.x);
  const Place<bunch_quads> place(share.first + quad * share.lane, values.length,
                                 tiling.quad_step());
  const int rows = place.has(0) ? share.rows : 0;
  const TermTable terms{shared_memory<Terms>(), values.steps};
  await_and_release();

  Powers powers;
  int index = share.team;
#pragma unroll 1
  do {
    const Row row = tiling.row(share, index);
    Fetched<bunch_quads> x;
    if (index < rows) x = fetch(row_start(values.x, values.type, row), values.type, place);
    if (index == share.team) {
      terms.fill(tiling, share);
      __syncthreads();
    }
    if (index < rows) powers.add(evaluate(values, row, place, terms.of_row(index), x), place);
    index += tiling.teams;
  } while (index < rows);

  powers = sum_over_block(powers);
  if (threadIdx.x != 0) return;
  if (job.total.count == 1) {
    job.total.moments[blockIdx.x] = powers.moments(job.total.inverse_size, job.total.eps);
  } else {
    job.total.parts[blockIdx.x] = powers;
  }
}

__global__ void __launch_bounds__(max_threads) total_kernel(const Total total) {
  await_and_release();
  const Powers* const parts = total.parts + int64_t{blockIdx.x} * total.count;
  Powers powers;
  for (int i = threadIdx.x; i < total.count; i += blockDim.x) powers.add(parts[i]);
  powers = sum_over_block(powers);
  if (threadIdx.x == 0) total.moments[blockIdx.x] = powers.moments(total.inverse_size, total.eps);
}

inline RowSets sets_of(const pass::Measure& measure) {
  const pass::Values& values = measure.values;
  if (measure.statistics == pass::Statistics::batch) {
    return {values.channels, values.batch, 1, values.channels};
  }
  const int64_t rows = values.channels / measure.groups;
  return {values.batch * measure.groups, rows, rows, 1};
}

inline Tiling tiling_of(const pass::Measure& measure) {
  const pass::Values& values = measure.values;
  const RowSets sets = sets_of(measure);
  const RowCut cut = cut_row(values.length, max_threads);
  // More rounds share a block's reduction, while enough blocks remain to fill a GPU twice.
  constexpr int64_t values_for_a_round = 1024 * max_threads * bunch_values;
  const int64_t rounds = std::clamp<int64_t>(
      ceil_div(values.batch * values.channels * values.length, values_for_a_round), 1,
      std::min<int64_t>(sets.rows, 8));
  return {sets, values.channels, cut, max_threads / cut.lanes, static_cast<int>(rounds)};
}

inline void launch_measure(const pass::Measure& measure, Backend backend, const Context& context) {
  const Tiling tiling = tiling_of(measure);
  const RowSets sets = sets_of(measure);
  const Total total{static_cast<Powers*>(context.workspace),
                    static_cast<int>(tiling.blocks / sets.count), measure.eps,
                    1 / static_cast<double>(sets.rows * measure.values.length), measure.moments};
  launch_pass<measure_kernel>(
      {tiling.blocks, tiling.threads, TermTable::bytes(measure.values.steps, tiling)}, backend,
      context, MeasureJob{tiling, total, measure.values});
  if (total.count == 1) return;
  launch_pass<total_kernel>({sets.count, std::min(round_up(total.count, 32), max_threads)}, backend,
                            context, total);
}

}  // namespace atrous::cuda::passes
