// A depthwise layer. Each team works out its row's values once, into a plane in shared memory, and
// adds up the taps from there. A plane holds one phase of a strided input, and the halo of as many
// taps as fit, so some filters stage several in turn. Wide bunches serve only filters of stride 1
// whose values fit one plane and one bunch a thread: they have no registers for the loops.
#pragma once

#include <numeric>

#include "cuda/pass/plane.cuh"
#include "cuda/pass/steps.cuh"
#include "pass_taps.hpp"

namespace atrous::cuda::passes {

struct FilterJob {
  Tiling tiling;
  Divisor period;  ///< Taps this far apart read the same phase.
  int spacing;     ///< Of such taps, in their plane.
  int group_taps;  ///< The most that share a plane.
  int plane;       ///< Its floats. The taps' weights follow it.
  int pitch;       ///< From one team's plane to the next.
  int sums_start;  ///< Where the threads keep their sums between planes.
  int terms_start;
  int64_t weight_stride;
  pass::Filter filter;
};

/// Stages `extent` values from `origin` on. Those before the row are only zeroed. All
/// threads call `meanwhile` once, while their first loads are in flight.
template <int Quads, class Meanwhile>
__device__ __forceinline__ void stage_plane(const FilterJob& job, const Share& share, Row row,
                                            const TermTable& terms, int64_t origin, int extent,
                                            float* plane, Meanwhile meanwhile) {
  const pass::Values& values = job.filter.values;
  constexpr bool is_wide = Quads == wide_quads;
  const int stride = is_wide ? 1 : static_cast<int>(job.filter.stride);
  const int step = Runs<Quads>::quad_step(job.tiling);
  const int skipped =
      stride == 1 ? static_cast<int>(min(max(-origin, int64_t{0}), int64_t{extent})) & -quad : 0;
  const int covered = Quads * job.tiling.quad_step();
  int index = skipped + Runs<Quads>::offset(share.lane);
  bool is_first = true;
#pragma unroll 1
  do {
    Place<Quads> place(origin + int64_t{index} * stride, values.length, step * stride, stride);
    if (index >= extent) place.defined = 0;
    const Fetched<Quads> x = fetch(values.x, values, row, place);
    if (is_first) meanwhile();
    is_first = false;
    Bunch<Quads> bunch = x.unpack(values.type);
    if (place.defined != 0) {
      apply_steps(values.steps, values, row, place, terms.of_row(share.team), bunch);
    }
    place.fill_undefined(bunch, 0);
    put_quads(bunch, plane + index, step, extent - index);
    index += covered;
  } while (!is_wide && index < extent);
  const auto put_zeros = [&](int first, int end) {
#pragma unroll 1
    for (int i = first + share.offset(); i < end; i += job.tiling.quad_step()) {
      ptx::store_shared_chunk(pinned_address(plane + i), {});
    }
  };
  put_zeros(0, skipped);
  if (is_wide) put_zeros(skipped + covered, extent);
}

template <int Quads>
__device__ __forceinline__ void finish_filter(const FilterJob& job, const Share& share, Row row,
                                              int lead, const TermTable& terms,
                                              Bunch<Quads>& sums) {
  const pass::Filter& filter = job.filter;
  const pass::Values& values = filter.values;
  const int offset = Runs<Quads>::offset(share.lane);
  Place<Quads> place(share.first - lead + offset, filter.length,
                     Runs<Quads>::quad_step(job.tiling));
  if (job.tiling.segments.value() > 1) place.defined &= place.before(job.tiling.width - offset);
  apply_steps(filter.after, values, row, place, terms.of_row(share.team), sums);
  store(row_start(filter.result, values.type, row), values.type, place, sums);
}

template <int Quads>
__global__ void __launch_bounds__(max_threads, resident_blocks)
    filter_kernel(const __grid_constant__ FilterJob job) {
  const Tiling& tiling = job.tiling;
  const pass::Filter& filter = job.filter;
  const pass::Values& values = filter.values;
  const Share share = tiling.share(blockIdx.x, threadIdx.x);
  const bool has_work = share.team < share.rows;
  const Row row = tiling.row(share, share.team);
  const int lead = into_quad(row_start(filter.result, values.type, row), values.type);
  constexpr bool is_wide = Quads == wide_quads;
  const int64_t stride = is_wide ? 1 : filter.stride;
  const int period = is_wide ? 1 : job.period.value();
  const auto kernel_size = static_cast<int>(filter.kernel_size);

  float* const floats = shared_memory<float>();
  float* const plane = floats + (has_work ? share.team * job.pitch : 0);
  constexpr int kept_step = quad * max_threads;
  const int own_sums = job.sums_start + quad * static_cast<int>(threadIdx.x);
  float* const kept_sums = floats + own_sums;
  const TermTable before{reinterpret_cast<Terms*>(floats + job.terms_start), values.steps};
  const TermTable after{before.row(tiling.rows), filter.after};
  await_and_release();

  Bunch<Quads> sums;
  int phase = 0;
  int first_tap = 0;
  while (true) {
    const int taps =
        is_wide ? kernel_size
                : min(job.group_taps, 1 + job.period.divide(kernel_size - 1 - first_tap).quotient);
    const int64_t start =
        filter.first + (share.first - lead) * stride + first_tap * filter.dilation;
    const void* const x = advance(row_start(values.x, values.type, row), values.type, start);
    const int shift = stride == 1 ? into_quad(x, values.type) : 0;
    const int extent = has_work ? shift + tiling.width + (taps - 1) * job.spacing : 0;
    stage_plane<Quads>(job, share, row, before, start - shift, extent, plane, [&] {
#pragma unroll 1
      for (int tap = share.lane; has_work && tap <= taps; tap += tiling.lanes.value()) {
        const int in_kernel = first_tap + tap * period;
        const int64_t index = row.channel * job.weight_stride + in_kernel;
        plane[job.plane + tap] =
            read_or(tap < taps ? filter.weight : filter.bias, tap < taps ? index : row.channel, 0);
      }
      if (first_tap > 0) return;
      before.fill(tiling, share, true);
      after.fill(tiling, share);
      __syncthreads();
    });
    __syncthreads();

    if (first_tap == 0) {
      const float bias = plane[job.plane + taps];
      unrolled<sums.size>([&](int i) { sums.at[i] = bias; });
    } else {
      unrolled<sums.size>([&](int i) { sums.at[i] = kept_sums[i / quad * kept_step + i % quad]; });
    }
    add_plane(plane, shift + Runs<Quads>::offset(share.lane), Runs<Quads>::quad_step(tiling),
              plane + job.plane, taps, job.spacing, sums);
    first_tap += taps * period;
    if (first_tap >= kernel_size) first_tap = ++phase;
    if (is_wide || phase == period) break;
    put_quads(sums, kept_sums, kept_step, Quads * kept_step);
    __syncthreads();
  }
  if (has_work) finish_filter(job, share, row, lead, after, sums);
}

inline constexpr int longest_halo = 2048;
inline constexpr int most_taps = 256;  ///< Of a plane.

template <int Quads>
inline constexpr int team_capacity = Bunch<Quads>::size * max_threads;

/// With room for a plane's misalignment.
inline int64_t margin_for(int64_t halo) { return round_up(halo + quad - 1, quad); }

/// Leaves room for the halo in a team's first bunches, unless that would idle most of the team.
template <int Quads>
RowCut cut_filtered_row(const pass::Filter& filter, int halo) {
  const pass::Values& values = filter.values;
  const int64_t positions = filter.length + alignment_slack(filter.result, values.type);
  const int64_t whole_row = std::max(positions, values.length + quad - 1);
  if (filter.stride == 1 && whole_row <= team_capacity<Quads>) {
    return {1, static_cast<int>(round_up(positions, quad)), Runs<Quads>::lanes_for(whole_row)};
  }
  const int64_t margin = margin_for(halo);
  if (margin > margin_for(team_capacity<Quads> / 2)) return Runs<Quads>::cut(positions);
  const int64_t segments = ceil_div(positions, team_capacity<Quads> - margin);
  const auto width = static_cast<int>(round_up(ceil_div(positions, segments), quad));
  return {segments, width, Runs<Quads>::lanes_for(width + margin)};
}

template <int Quads>
void launch_filter(const pass::Filter& filter, int64_t weight_stride, Backend backend,
                   const Context& context) {
  constexpr int plane_floats = 6144;  // Of all teams.
  const pass::Values& values = filter.values;
  const int64_t rows = values.batch * values.channels;
  const int64_t common = std::gcd(filter.stride, filter.dilation);
  const int64_t period = std::min(filter.stride / common, int64_t{to_int(filter.kernel_size)});
  const int64_t spacing = filter.dilation / common;
  const int64_t fitting = 1 + longest_halo / spacing;

  FilterJob job{.period = Divisor(static_cast<int>(period)),
                .weight_stride = weight_stride,
                .filter = filter};
  job.group_taps = static_cast<int>(
      std::min({ceil_div(filter.kernel_size, period), fitting, int64_t{most_taps}}));
  job.spacing = job.group_taps > 1 ? static_cast<int>(spacing) : 0;
  const int halo = (job.group_taps - 1) * job.spacing;
  const RowCut cut = cut_filtered_row<Quads>(filter, halo);
  to_int(filter.stride * cut.lanes * quad * Quads);
  job.plane = round_up(cut.lanes * quad * Quads + halo + 2 * quad, quad);
  job.pitch = job.plane + round_up(job.group_taps + 1, quad);
  const int teams = std::min(max_threads / cut.lanes, plane_floats / job.pitch);
  const Tiling tiling({.rows = rows}, values.channels, cut, teams);
  job.tiling = tiling;
  job.sums_start = tiling.teams * job.pitch;
  job.terms_start =
      job.sums_start + (job.group_taps < filter.kernel_size ? quad * Quads * max_threads : 0);
  const int bytes = job.terms_start * static_cast<int>(sizeof(float)) +
                    TermTable::bytes(values.steps, tiling) + TermTable::bytes(filter.after, tiling);
  launch_pass<filter_kernel<Quads>>({tiling.blocks, tiling.threads, bytes}, backend, context, job);
}

inline void launch_filter(const pass::Filter& whole, Backend backend, const Context& context) {
  const pass::Filter filter = without_idle_taps(whole);
  static_assert(longest_halo <= team_capacity<wide_quads> / 2);
  const bool fits_one_plane = filter.stride == 1 && filter.kernel_size <= most_taps &&
                              (filter.kernel_size - 1) * filter.dilation <= longest_halo;
  if (fits_one_plane && suits_wide_bunches(filter.values) && suits_runs(filter.length) &&
      are_plain(filter.after)) {
    return launch_filter<wide_quads>(filter, whole.kernel_size, backend, context);
  }
  launch_filter<narrow_quads>(filter, whole.kernel_size, backend, context);
}

}  // namespace atrous::cuda::passes
