// Passes over all channels of a position: softmax, and LayerNorm's moments. A thread takes one quad
// of every `teams`-th channel, and the teams then add up what they have.
#pragma once

#include <bit>
#include <cfloat>

#include "cuda/pass/powers.cuh"
#include "cuda/pass/steps.cuh"

namespace atrous::cuda::passes {

inline constexpr int column_threads = 256;

template <class Pass>
struct ColumnJob {
  Divisor lanes;
  Divisor segments;
  int teams;
  Pass pass;
};

/// A thread's part of a block's columns.
struct Column {
  template <class Pass>
  __device__ explicit Column(const ColumnJob<Pass>& job)
      : values(job.pass.values), lanes(job.lanes.value()), teams(job.teams) {
    const auto [block_sample, segment] = job.segments.divide(static_cast<int>(blockIdx.x));
    const auto [own_team, lane] = job.lanes.divide(static_cast<int>(threadIdx.x));
    sample = block_sample;
    team = own_team;
    place = {(int64_t{segment} * lanes + lane) * quad, values.length, quad};
  }

  /// Calls use(row, bunch) for each of the thread's channels, with the next one's load in flight.
  template <class Use>
  __device__ __forceinline__ void sweep(Use use) const {
    const auto channels = static_cast<int>(values.channels);
    Fetched<1> next;
#pragma unroll 1
    for (Row row{sample, team - teams}; row.channel < channels; row.channel += teams) {
      const Fetched<1> x = next;
      if (row.channel + teams < channels) {
        const Row ahead{sample, row.channel + teams};
        next = fetch(values.x, values, ahead, place);
      }
      if (row.channel < 0) continue;
      const auto terms = [&](int index) {
        return terms_of_row(values.steps.list[index], row, channels);
      };
      use(row, evaluate(values, row, place, terms, x));
    }
  }

  /// Gives each thread the totals of all teams.
  template <class Sum>
  __device__ __forceinline__ void add_teams(Sum (&sums)[quad]) const {
    const auto slot = [&](int i, int of_team) -> Sum& {
      const int index = (i * teams + of_team - team) * lanes + static_cast<int>(threadIdx.x);
      return shared_memory<Sum>()[index];
    };
    for (int left = teams; left > 1;) {
      const int half = (left + 1) / 2;
      if (team >= half && team < left) unrolled<quad>([&](int i) { slot(i, team) = sums[i]; });
      __syncthreads();
      if (team + half < left) {
        unrolled<quad>([&](int i) { sums[i].add(slot(i, team + half)); });
      }
      left = half;
    }
    if (team == 0) unrolled<quad>([&](int i) { slot(i, team) = sums[i]; });
    __syncthreads();
    unrolled<quad>([&](int i) { sums[i] = slot(i, 0); });
  }

  const pass::Values& values;
  int lanes;
  int teams;
  int sample;
  int team;
  Place<1> place;
};

/// The sum of exp(x - largest).
struct alignas(8) Exponentials {
  float largest = -FLT_MAX;
  float sum = 0;

  __device__ void add(const Exponentials& other) {
    const float ratio = GpuMath::exp(-fabsf(largest - other.largest));
    sum = other.largest > largest ? fmaf(sum, ratio, other.sum) : fmaf(other.sum, ratio, sum);
    largest = fmaxf(largest, other.largest);
  }
};

__global__ void __launch_bounds__(column_threads)
    softmax_kernel(const __grid_constant__ ColumnJob<pass::Softmax> job) {
  const Column column(job);
  const DataType type = job.pass.values.type;
  const bool is_log = job.pass.is_log;
  await_and_release();
  Exponentials totals[quad];
  column.sweep([&](Row, const Bunch<1>& bunch) {
    unrolled<quad>([&](int i) { totals[i].add({bunch.at[i], 1}); });
  });
  column.add_teams(totals);
  float scales[quad];
  unrolled<quad>([&](int i) {
    // As in PyTorch, an infinity makes its whole column NaN.
    const float sum = isinf(totals[i].largest) ? NAN : totals[i].sum;
    scales[i] = is_log ? logf(sum) : GpuMath::reciprocal(sum);
  });
  column.sweep([&](Row row, Bunch<1> bunch) {
    bunch.change([&](float x, int i) {
      const float distance = x - totals[i].largest;
      return is_log ? distance - scales[i] : GpuMath::exp(distance) * scales[i];
    });
    store(row_start(job.pass.result, type, row), type, column.place, bunch);
  });
}

__global__ void __launch_bounds__(column_threads)
    position_moments_kernel(const __grid_constant__ ColumnJob<pass::Measure> job) {
  const Column column(job);
  await_and_release();
  Powers totals[quad];
  column.sweep([&](Row, const Bunch<1>& bunch) {
    unrolled<quad>([&](int i) { totals[i].add(bunch.at[i]); });
  });
  column.add_teams(totals);
  if (column.team != 0) return;
  const Place<1>& place = column.place;
  pass::Moments* const moments = job.pass.moments + column.sample * place.length + place.first;
  const double inverse_count = 1 / static_cast<double>(column.values.channels);
  unrolled<quad>([&](int i) {
    if (place.has(i)) moments[i] = totals[i].moments(inverse_count, job.pass.eps);
  });
}

template <auto Kernel, class Sum, class Pass>
void launch_columns(const Pass& pass, Backend backend, const Context& context) {
  const pass::Values& values = pass.values;
  const int64_t quads = ceil_div(values.length, quad);
  // A wide team reads longer runs and adds fewer parts, if that leaves enough blocks.
  constexpr int64_t blocks_to_fill_a_gpu = 1024;
  const int64_t widest = std::max<int64_t>(column_threads / values.channels, 4);
  const int64_t filling = std::min<int64_t>(values.batch * quads / blocks_to_fill_a_gpu, 64);
  const int64_t wanted = std::bit_floor(static_cast<unsigned>(std::max(widest, filling)));
  const auto lanes = static_cast<int>(std::min(wanted, quads));
  const int teams = std::min(column_threads / lanes, to_int(values.channels));
  const int segments = to_int(ceil_div(quads, lanes));
  const int threads = teams * lanes;
  launch_pass<Kernel>(
      {values.batch * segments, threads, threads * quad * static_cast<int>(sizeof(Sum))}, backend,
      context, ColumnJob<Pass>{Divisor(lanes), Divisor(segments), teams, pass});
}

}  // namespace atrous::cuda::passes
