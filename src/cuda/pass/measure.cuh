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

template <int Quads>
__global__ void __launch_bounds__(max_threads, resident_blocks)
    measure_kernel(const __grid_constant__ MeasureJob job) {
  const Tiling& tiling = job.tiling;
  const pass::Values& values = job.values;
  const Share share = tiling.share(block_from_end(), threadIdx.x);
  Place<Quads> place(share.first + Runs<Quads>::offset(share.lane), values.length,
                     Runs<Quads>::quad_step(tiling));
  const int rows = place.has(0) ? share.rows : 0;
  if (share.team >= rows) place.defined = 0;
  const TermTable terms{shared_memory<Terms>(), values.steps};
  await_and_release();

  Powers powers;
  int index = share.team;
#pragma unroll 1
  do {
    const Row row = tiling.row(share, index);
    place = place.pinned();
    const Fetched<Quads> x = fetch(values.x, values, row, place);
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
    job.total.moments[block_from_end()] = powers.moments(job.total.inverse_size, job.total.eps);
  } else {
    job.total.parts[block_from_end()] = powers;
  }
}

__global__ void total_kernel(const Total total) {
  await_and_release();
  const Powers* const parts = total.parts + int64_t{blockIdx.x} * total.count;
  Powers powers;
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < static_cast<unsigned>(total.count); i += blockDim.x)
    powers.add(parts[i]);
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

template <int Quads>
Tiling tiling_of(const pass::Measure& measure) {
  const pass::Values& values = measure.values;
  const RowSets sets = sets_of(measure);
  const RowCut cut = Runs<Quads>::cut(values.length);
  const int teams = max_threads / cut.lanes;
  // More rounds share a block's reduction, as long as the blocks fill a large GPU once.
  constexpr int blocks_at_once = 128 * resident_blocks;
  const int64_t rounds = ceil_div(Tiling(sets, values.channels, cut, teams).blocks, blocks_at_once);
  return {sets, values.channels, cut, teams,
          static_cast<int>(std::min<int64_t>({rounds, sets.rows, 8}))};
}

inline constexpr int narrow_measure_quads = 2;

inline std::size_t measure_workspace_bytes(const pass::Measure& measure) {
  return sizeof(Powers) * std::max(tiling_of<wide_quads>(measure).blocks,
                                   tiling_of<narrow_measure_quads>(measure).blocks);
}

template <int Quads>
void launch_measure(const pass::Measure& measure, Backend backend, const Context& context) {
  const Tiling tiling = tiling_of<Quads>(measure);
  const RowSets sets = sets_of(measure);
  const Total total{static_cast<Powers*>(context.workspace),
                    static_cast<int>(tiling.blocks / sets.count), measure.eps,
                    1 / static_cast<double>(sets.rows * measure.values.length), measure.moments};
  launch_pass<measure_kernel<Quads>>(
      {tiling.blocks, tiling.threads, TermTable::bytes(measure.values.steps, tiling)}, backend,
      context, MeasureJob{tiling, total, measure.values});
  if (total.count == 1) return;
  launch_pass<total_kernel>({sets.count, std::min(round_up(total.count, 32), max_threads)}, backend,
                            context, total);
}

inline void launch_measure(const pass::Measure& measure, Backend backend, const Context& context) {
  if (suits_wide_bunches(measure.values) && suits_runs(measure.values.length))
    return launch_measure<wide_quads>(measure, backend, context);
  launch_measure<narrow_measure_quads>(measure, backend, context);
}

}  // namespace atrous::cuda::passes
