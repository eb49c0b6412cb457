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

template <int Quads>
__device__ __forceinline__ Fetched<Quads> fetch_merged(const MapJob& job, Row row,
                                                       const Place<Quads>& place) {
  const pass::Values& values = job.map.values;
  const pass::Merge& merge = job.map.merge;
  const Divisor& phases = job.merged_phases;
  // A place can start up to a quad before its row.
  const int64_t start = place.first + merge.first + quad * merge.count;
  const int64_t far = start >> 30 == 0 ? 0 : start / merge.count;
  const auto near = static_cast<int>(start - far * merge.count);
  const Divisor::Result hop = phases.divide(place.quad_step);

  Fetched<Quads> fetched;
  with_width(values.type, [&]<class Bits>(Bits) {
    const auto* const main =
        static_cast<const Bits*>(row_start(values.x, values.type, row)) + (far - quad);
    const auto* const rest =
        static_cast<const Bits*>(row_start(merge.rest, values.type, row)) + (far - quad);
    const auto locate = [&](int i) {
      const auto [column, phase] = phases.divide(near + place.offset(i));
      const int in_rest = phase - static_cast<int>(merge.rest_phase);
      const int64_t stride = in_rest < 0 ? values.x.channel_stride : merge.rest.channel_stride;
      const int rows = (in_rest < 0 ? phase : in_rest) * job.tiling.channels.value();
      return ptx::pinned_global((in_rest < 0 ? main : rest) + rows * stride + column);
    };
    if (Quads == wide_quads || hop.remainder == 0) {  // All quads meet the same phases.
      unrolled<quad>([&](int first) {
        const Bits* const source = locate(first);
        unrolled<Quads>([&](int q) {
          const int columns = q * hop.quotient;
          if (place.has(quad * q + first)) fetched.words[quad * q + first] = source[columns];
        });
      });
    } else {
      unrolled<quad * Quads>([&](int i) {
        if (place.has(i)) fetched.words[i] = *locate(i);
      });
    }
  });
  return fetched;
}

// Hopper's maps fit in 80 registers.
#if __CUDA_ARCH__ >= 900
inline constexpr int resident_maps = resident_blocks + 1;
#else
inline constexpr int resident_maps = resident_blocks;
#endif

template <int Quads>
__global__ void __launch_bounds__(max_threads, resident_maps)
    map_kernel(const __grid_constant__ MapJob job) {
  const Tiling& tiling = job.tiling;
  const pass::Values& values = job.map.values;
  const pass::Spread& spread = job.map.spread;
  const Share share = tiling.share(block_from_end(), threadIdx.x);
  const bool has_work = share.team < share.rows && share.phase < spread.phases;
  const Row row = tiling.row(share, share.team);
  void* const result = row_start(job.map.result, values.type,
                                 {row.sample, share.phase * tiling.channels.value() + row.channel});
  const int64_t first = share.first + share.offset() - into_quad(result, values.type);
  const auto stride = static_cast<int>(spread.stride);
  Place<Quads> source(spread.first + first * stride + share.phase * spread.spacing, values.length,
                      tiling.quad_step() * stride, stride, spread.padding);
  if (!has_work) source.defined = 0;
  await_and_release();

  const Fetched<Quads> x = job.merged_phases.value() > 1 ? fetch_merged(job, row, source)
                                                         : fetch(values.x, values, row, source);
  const TermTable terms{shared_memory<Terms>(), values.steps};
  terms.fill(tiling, share);
  __syncthreads();
  if (!has_work) return;
  Bunch<Quads> bunch = evaluate(values, row, source, terms.of_row(share.team), x);
  source.fill_undefined(bunch, 0);
  store(result, values.type, Place<Quads>(first, spread.length, tiling.quad_step()), bunch);
}

/// Teams with a multiple of so many lanes have their quads whole columns apart.
inline int64_t lane_period(const pass::Merge& merge) {
  return merge.count / std::gcd(merge.count, int64_t{quad});
}

template <int Quads>
void launch_map(const pass::Map& map, Backend backend, const Context& context) {
  const pass::Values& values = map.values;
  const pass::Spread& spread = map.spread;
  const int phases = phases_in_tile(spread.phases);
  const int most = max_threads / phases;
  const int64_t positions = spread.length + alignment_slack(map.result, values.type);
  RowCut cut = cut_row<Quads>(positions, most);
  if (const int64_t period = lane_period(map.merge); period <= most) {
    const int64_t lanes = std::min(round_up(cut.lanes, period), most / period * period);
    cut = cut_for_lanes<Quads>(positions, static_cast<int>(lanes));
  }
  to_int(cut.width * spread.stride);
  to_int(values.channels * spread.phases * map.merge.count);
  // Long rows go by sample and position, as in the layers. Short ones fill tiles across samples.
  const RowSets sets = cut.segments > 1 ? RowSets{values.batch, values.channels, values.channels}
                                        : RowSets{.rows = values.batch * values.channels};
  const Tiling tiling(sets, values.channels, cut, most / cut.lanes, 1, spread.phases, phases);
  launch_pass<map_kernel<Quads>>(
      {tiling.blocks, tiling.threads, TermTable::bytes(values.steps, tiling)}, backend, context,
      MapJob{tiling, Divisor(to_int(map.merge.count)), map});
}

inline void launch_map(pass::Map map, Backend backend, const Context& context) {
  pass::Values& values = map.values;
  if (map.merge.rest.data == nullptr) map.merge.rest_phase = map.merge.count;
  if (map.merge.count == 1) values.x.data = advance(values.x.data, values.type, map.merge.first);
  if (suits_wide_bunches(values) &&
      lane_period(map.merge) <= max_threads / phases_in_tile(map.spread.phases)) {
    return launch_map<wide_quads>(map, backend, context);
  }
  launch_map<narrow_quads>(map, backend, context);
}

}  // namespace atrous::cuda::passes
