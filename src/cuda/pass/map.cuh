// A map. Its stores are aligned quads, and its loads gather whatever those need: the first-level
// cache puts phases back together.
#pragma once

#include <numeric>

#include "cuda/pass/steps.cuh"

namespace atrous::cuda::passes {

struct MapJob {
  Tiling tiling;
  Divisor merged_phases;
  pass::Map map;
};

__device__ __forceinline__ Fetched<bunch_quads> fetch_merged(const MapJob& job, Row row,
                                                             const Place<bunch_quads>& place) {
  const pass::Values& values = job.map.values;
  const pass::Merge& merge = job.map.merge;
  const Divisor& phases = job.merged_phases;
  // A place can start up to a quad before its row.
  const int64_t start = place.first + merge.first + quad * merge.count;
  const int64_t far = start >> 30 == 0 ? 0 : start / merge.count;
  const auto near = static_cast<int>(start - far * merge.count);
  const Divisor::Result hop = phases.divide(place.quad_step);

  Fetched<bunch_quads> fetched;
  with_width(values.type, [&]<class Bits>(Bits) {
    const auto* const main = static_cast<const Bits*>(row_start(values.x, values.type, row));
    const auto* const rest = static_cast<const Bits*>(row_start(merge.rest, values.type, row));
    const auto locate = [&](int i) {
      const auto [column, phase] = phases.divide(near + place.offset(i));
      const int64_t in_rest = phase - merge.rest_phase;
      const Bits* const source = in_rest < 0
                                     ? main + phase * values.channels * values.x.channel_stride
                                     : rest + in_rest * values.channels * merge.rest.channel_stride;
      return source + (far - quad + column);
    };
    if (hop.remainder == 0) {  // All quads meet the same phases.
      unrolled<quad>([&](int first) {
        const Bits* const source = locate(first);
        unrolled<bunch_quads>([&](int q) {
          if (place.has(quad * q + first))
            fetched.words[quad * q + first] = source[q * hop.quotient];
        });
      });
    } else {
      unrolled<bunch_values>([&](int i) {
        if (place.has(i)) fetched.words[i] = *locate(i);
      });
    }
  });
  return fetched;
}

__global__ void __launch_bounds__(max_threads, 3) map_kernel(const __grid_constant__ MapJob job) {
  const Tiling& tiling = job.tiling;
  const pass::Values& values = job.map.values;
  const pass::Spread& spread = job.map.spread;
  const Share share = tiling.share(blockIdx.x, threadIdx.x);
  const bool has_work = share.team < share.rows && share.phase < spread.phases;
  const Row row = tiling.row(share, share.team);
  void* const result = row_start(job.map.result, values.type,
                                 {row.sample, share.phase * tiling.channels.value() + row.channel});
  const int64_t first = share.first + quad * share.lane - into_quad(result, values.type);
  const auto stride = static_cast<int>(spread.stride);
  const Place<bunch_quads> source(spread.first + first * stride + share.phase * spread.spacing,
                                  values.length, tiling.quad_step() * stride, stride,
                                  spread.padding);
  await_and_release();

  Fetched<bunch_quads> x;
  if (has_work) {
    x = job.merged_phases.value() > 1
            ? fetch_merged(job, row, source)
            : fetch(row_start(values.x, values.type, row), values.type, source);
  }
  const TermTable terms{shared_memory<Terms>(), values.steps};
  terms.fill(tiling, share);
  __syncthreads();
  if (!has_work) return;
  const Bunch<bunch_quads> bunch = evaluate(values, row, source, terms.of_row(share.team), x);
  store(result, values.type, Place<bunch_quads>(first, spread.length, tiling.quad_step()), bunch);
}

/// Prefers teams whose quads lie whole columns apart.
inline RowCut cut_merged_row(int64_t positions, int most, int64_t phases) {
  const RowCut cut = cut_row(positions, most);
  const int64_t period = phases / std::gcd(phases, int64_t{quad});
  if (period > cut.lanes) return cut;
  const auto lanes =
      static_cast<int>(std::min(round_up(cut.lanes, period), most / period * period));
  return {ceil_div(positions, bunch_values * lanes), bunch_values * lanes, lanes};
}

inline void launch_map(pass::Map map, Backend backend, const Context& context) {
  pass::Values& values = map.values;
  const pass::Spread& spread = map.spread;
  if (map.merge.rest.data == nullptr) map.merge.rest_phase = map.merge.count;
  if (map.merge.count == 1) {
    values.x.data =
        static_cast<const char*>(values.x.data) + map.merge.first * size_of(values.type);
  }
  const int64_t rows = values.batch * values.channels;
  const int phases = phases_in_tile(spread.phases);
  const int threads = std::max(threads_for(rows * spread.phases * spread.length), 8 * phases);
  const int64_t positions = spread.length + alignment_slack(map.result, values.type);
  const RowCut cut = cut_merged_row(positions, threads / phases, map.merge.count);
  narrow(cut.width * spread.stride);
  narrow(values.channels * spread.phases);
  const Tiling tiling({.rows = rows}, values.channels, cut, threads / phases / cut.lanes, 1,
                      spread.phases, phases);
  launch_pass<map_kernel>({tiling.blocks, tiling.threads, TermTable::bytes(values.steps, tiling)},
                          backend, context, MapJob{tiling, Divisor(narrow(map.merge.count)), map});
}

}  // namespace atrous::cuda::passes
