// A depthwise layer. Each team works out its row's values once, into a plane in shared memory, and
// adds up the taps from there. A plane holds one phase of a strided input, and the halo of as many
// taps as fit, so some filters stage several in turn.
#pragma once

#include <numeric>

#include "cuda/pass/steps.cuh"

namespace atrous::cuda::passes {

struct FilterJob {
  Tiling tiling;
  int period;      ///< Taps this far apart read the same phase.
  int spacing;     ///< Of such taps, in their plane.
  int group_taps;  ///< The most that share a plane.
  int plane;       ///< Its floats. The taps' weights follow it.
  int pitch;       ///< From one team's plane to the next.
  int sums_start;  ///< Where the threads keep their sums between planes.
  int terms_start;
  pass::Filter filter;
};

using Sums = Bunch<bunch_quads>;

__device__ inline float4& quad_at(float* floats) { return *reinterpret_cast<float4*>(floats); }

/// Moves the quads that `exists` accepts, by their offsets.
template <class Exists>
__device__ __forceinline__ void put_quads(const Sums& bunch, float* target, int step,
                                          Exists exists) {
  unrolled<bunch_quads>([&](int q) {
    const float* const values = bunch.at + quad * q;
    if (exists(q * step)) quad_at(target + q * step) = {values[0], values[1], values[2], values[3]};
  });
}

/// sums += weight * the values that start `Shift` after each aligned quad.
template <int Shift>
__device__ __forceinline__ void add_tap(float weight, float* aligned, int step, Sums& sums) {
  unrolled<bunch_quads>([&](int q) {
    const float4 near = quad_at(aligned + q * step);
    const float4 far = Shift == 0 ? near : quad_at(aligned + q * step + quad);
    const float values[] = {near.x, near.y, near.z, near.w, far.x, far.y, far.z, far.w};
    unrolled<quad>([&](int i) {
      sums.at[quad * q + i] = fmaf(weight, values[Shift + i], sums.at[quad * q + i]);
    });
  });
}

__device__ __forceinline__ void add_taps(const FilterJob& job, float* plane, int offset, int taps,
                                         Sums& sums) {
  const int step = job.tiling.quad_step();
#pragma unroll 1
  for (int tap = 0; tap < taps; ++tap, offset += job.spacing) {
    const float weight = plane[job.plane + tap];
    float* const aligned = plane + (offset & -quad);
    if ((offset & 1) == 0) {
      (offset & 2) == 0 ? add_tap<0>(weight, aligned, step, sums)
                        : add_tap<2>(weight, aligned, step, sums);
    } else {
      (offset & 2) == 0 ? add_tap<1>(weight, aligned, step, sums)
                        : add_tap<3>(weight, aligned, step, sums);
    }
  }
}

/// Stages the values from `origin` on, as far as `extent`. The first `skipped` are zeros. All
/// threads call `meanwhile` once, while their first loads are in flight.
template <class Meanwhile>
__device__ __forceinline__ void stage_plane(const FilterJob& job, const Share& share, Row row,
                                            const TermTable& terms, int64_t origin, int extent,
                                            float* plane, Meanwhile meanwhile) {
  const pass::Values& values = job.filter.values;
  const auto stride = static_cast<int>(job.filter.stride);
  const int step = job.tiling.quad_step();
  const int skipped =
      stride == 1 ? static_cast<int>(min(max(-origin, int64_t{0}), int64_t{extent})) & -quad : 0;
  int index = skipped + quad * share.lane;
  bool is_first = true;
#pragma unroll 1
  do {
    const Place<bunch_quads> place(origin + int64_t{index} * stride, values.length, step * stride,
                                   stride);
    const bool reads = index < extent && place.inside != 0;
    Fetched<bunch_quads> x;
    if (reads) x = fetch(row_start(values.x, values.type, row), values.type, place);
    if (is_first) meanwhile();
    is_first = false;
    Sums bunch{};
    if (reads) bunch = evaluate(values, row, place, terms.of_row(share.team), x);
    put_quads(bunch, plane + index, step, [&](int offset) { return index + offset < extent; });
    index += bunch_quads * step;
  } while (index < extent);
#pragma unroll 1
  for (index = quad * share.lane; index < skipped; index += step) quad_at(plane + index) = {};
}

__global__ void __launch_bounds__(max_threads, 2)
    filter_kernel(const __grid_constant__ FilterJob job) {
  const Tiling& tiling = job.tiling;
  const pass::Filter& filter = job.filter;
  const pass::Values& values = filter.values;
  const Share share = tiling.share(blockIdx.x, threadIdx.x);
  const bool has_work = share.team < share.rows;
  const Row row = tiling.row(share, share.team);
  const int lead = into_quad(row_start(filter.result, values.type, row), values.type);
  const auto kernel_size = static_cast<int>(filter.kernel_size);

  float* const floats = shared_memory<float>();
  float* const plane = floats + share.team * job.pitch;
  float* const kept_sums = floats + job.sums_start + quad * threadIdx.x;
  const TermTable before{reinterpret_cast<Terms*>(floats + job.terms_start), values.steps};
  const TermTable after{before.entries + values.steps.count * tiling.rows, filter.after};
  await_and_release();

  Sums sums;
  int phase = 0;
  int first_tap = 0;
  while (true) {
    int taps = 1;
    if (job.group_taps > 1)
      taps = min(job.group_taps, ceil_div(kernel_size - first_tap, job.period));
    const int64_t start =
        filter.first + (share.first - lead) * filter.stride + first_tap * filter.dilation;
    const void* const x = advance(row_start(values.x, values.type, row), values.type, start);
    const int shift = filter.stride == 1 ? into_quad(x, values.type) : 0;
    const int extent = has_work ? shift + tiling.width + (taps - 1) * job.spacing : 0;
    stage_plane(job, share, row, before, start - shift, extent, plane, [&] {
#pragma unroll 1
      for (int tap = share.lane; has_work && tap <= taps; tap += tiling.lanes.value()) {
        const int64_t index = row.channel * filter.kernel_size + first_tap + tap * job.period;
        plane[job.plane + tap] =
            read_or(tap < taps ? filter.weight : filter.bias, tap < taps ? index : row.channel, 0);
      }
      if (first_tap > 0) return;
      before.fill(tiling, share, 1);
      after.fill(tiling, share, 1 + values.steps.count);
      __syncthreads();
    });
    __syncthreads();

    if (has_work) {
      if (first_tap == 0) {
        const float bias = plane[job.plane + taps];
        unrolled<bunch_values>([&](int i) { sums.at[i] = bias; });
      } else {
        unrolled<bunch_values>(
            [&](int i) { sums.at[i] = kept_sums[i / quad * quad * tiling.threads + i % quad]; });
      }
      add_taps(job, plane, shift + quad * share.lane, taps, sums);
    }
    first_tap += taps * job.period;
    if (first_tap >= kernel_size) first_tap = ++phase;
    if (phase == job.period) break;
    if (has_work) put_quads(sums, kept_sums, quad * tiling.threads, [](int) { return true; });
    sums = {};  // Frees the registers.
    __syncthreads();
  }
  if (!has_work) return;

  Place<bunch_quads> place(share.first - lead + quad * share.lane, filter.length,
                           tiling.quad_step());
  unrolled<bunch_quads>([&](int q) {
    if (quad * share.lane + q * place.quad_step >= tiling.width) place.inside &= ~(15U << quad * q);
  });
  apply_steps(filter.after, values.type, row, place, after.of_row(share.team), sums);
  store(row_start(filter.result, values.type, row), values.type, place, sums);
}

/// Leaves room for the halo in a team's first bunches, unless that would idle much of the team.
inline RowCut cut_filtered_row(const pass::Filter& filter, int halo, int most) {
  const pass::Values& values = filter.values;
  const int64_t positions = filter.length + alignment_slack(filter.result, values.type);
  const int capacity = most * bunch_values;
  const int64_t whole_row = std::max(positions, values.length + 2 * quad);
  if (filter.stride == 1 && whole_row <= capacity) {
    return {1, static_cast<int>(round_up(positions, quad)), lanes_for(whole_row, most)};
  }
  const int extra = round_up(halo + quad - 1, quad);
  if (extra > capacity / 4) return cut_row(positions, most);
  const int64_t segments = ceil_div(positions, capacity - extra);
  const auto width = static_cast<int>(round_up(ceil_div(positions, segments), quad));
  return {segments, width, lanes_for(width + extra, most)};
}

inline void launch_filter(const pass::Filter& filter, Backend backend, const Context& context) {
  constexpr int longest_halo = 2048;
  constexpr int most_taps = 256;
  constexpr int plane_floats = 8192;  // Of all teams.
  const pass::Values& values = filter.values;
  const int64_t rows = values.batch * values.channels;
  const int64_t common = std::gcd(filter.stride, filter.dilation);
  const int64_t period = std::min(filter.stride / common, int64_t{narrow(filter.kernel_size)});
  const int64_t spacing = filter.dilation / common;
  const int64_t fitting = spacing < filter.length ? 1 + longest_halo / spacing : 1;

  FilterJob job{.period = static_cast<int>(period), .filter = filter};
  job.group_taps = static_cast<int>(
      std::min({ceil_div(filter.kernel_size, period), fitting, int64_t{most_taps}}));
  job.spacing = job.group_taps > 1 ? static_cast<int>(spacing) : 0;
  const int halo = (job.group_taps - 1) * job.spacing;
  const int threads = threads_for(rows * filter.length);
  const RowCut cut = cut_filtered_row(filter, halo, threads);
  narrow(cut.lanes * bunch_values * filter.stride);
  job.plane = round_up(cut.lanes * bunch_values + halo + 2 * quad, quad);
  job.pitch = job.plane + round_up(job.group_taps + 1, quad);
  const Tiling& tiling = job.tiling = {{.rows = rows},
                                       values.channels,
                                       cut,
                                       std::min(threads / cut.lanes, plane_floats / job.pitch)};
  job.sums_start = tiling.teams * job.pitch;
  job.terms_start =
      job.sums_start + (job.group_taps < filter.kernel_size ? bunch_values * tiling.threads : 0);
  const int bytes = job.terms_start * static_cast<int>(sizeof(float)) +
                    TermTable::bytes(values.steps, tiling) + TermTable::bytes(filter.after, tiling);
  launch_pass<filter_kernel>({tiling.blocks, tiling.threads, bytes}, backend, context, job);
}

}  // namespace atrous::cuda::passes
