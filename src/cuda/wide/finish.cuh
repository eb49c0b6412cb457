// Runs a job's instructions on a tile. Each is looked at once for 32 values of each thread.
#pragma once

#include <type_traits>

#include "cuda/core/parameter.cuh"
#include "cuda/pass/quick_math.cuh"
#include "cuda/wide/shared.cuh"
#include "cuda/wide/values.cuh"

namespace atrous::cuda::wides {

/// Fills a table of (terms, column). Its readers must synchronise afterwards.
__device__ __forceinline__ void fill_terms(const Job& job, Tile tile, int column, Terms* table) {
  const auto read = [](Array array, std::int64_t index, float absent) {
    return Parameter(array, static_cast<int>(index)).value(absent);
  };
  if (column >= job.tile_columns) return;
  const int channel =
      min(job.columns_of(tile, column / unit).first_channel + column % unit, job.channels - 1);
  // A tile holds only one sample if it takes a sample's statistics.
  const int sample = job.pitch.divide(tile.first_row).quotient;
#pragma unroll 1
  for (int i = 0; i < job.term_count; ++i) {
    table[i * job.tile_columns + column] = {
        pass::terms_of(job.terms[i], sample, channel, job.channels, read)};
  }
}

__device__ __forceinline__ void activate(Activation activation, const Terms* terms,
                                         Values& values) {
  pass::with_definition<QuickMath>(activation, 0, 0, [&]<class Function>(Function function) {
    values.change([&](float value, int, int c) {
      if constexpr (std::is_same_v<Function, Relu>) return ptx::relu(value);
      if constexpr (requires { function.weight; }) function.weight = terms[c].scale;
      if constexpr (requires { function.gain; }) function.gain = terms[c].shift;
      return function.value(value);
    });
  });
}

__device__ __forceinline__ void normalize_positions(const Job& job, const pass::Moments* table,
                                                    const Place& place, Values& values) {
  pass::Moments moments[spots] = {};
  unrolled<spots>([&](int s) {
    const auto [sample, position] = place.at[s];
    if (position >= 0) moments[s] = table[std::int64_t{sample} * job.sample_rows + position];
  });
  values.change(
      [&](float value, int s, int) { return (value - moments[s].mean) * moments[s].inv_std; });
}

/// `terms` starts at the unit's first column. A map keeps nothing, and a layer has no moments.
template <bool IsMap>
__device__ __forceinline__ void run_instructions(const Job& job, Place place, const Terms* terms,
                                                 Values& values) {
  using Kind = Instruction::Kind;
  Values kept;
#pragma unroll 1
  for (int i = 0; i < job.instruction_count; ++i) {
    pin(place);
    const auto [kind, index, activation] = job.instructions[i];
    const Terms* const own = terms + std::ptrdiff_t{index} * job.tile_columns;
    if (kind == Kind::store) {
      store(job.transfers[index], job.type, place, values);
    } else if (kind == Kind::activate) {
      activate(activation, own, values);
    } else if (kind == Kind::add || kind == Kind::multiply) {
      Values operand = fetch(job.transfers[index], job.type, place);
      if (IsMap && !activation.is_identity()) activate(activation, terms, operand);
      if (kind == Kind::add) {
        values.change([&](float x, int s, int c) { return x + operand.at[s][c]; });
      } else {
        values.change([&](float x, int s, int c) { return x * operand.at[s][c]; });
      }
    } else if (kind == Kind::normalize) {
      values.change(
          [&](float x, int, int c) { return fmaf(x - own[c].mean, own[c].scale, own[c].shift); });
    } else if (IsMap) {
      normalize_positions(job, job.terms[index].moments, place, values);
    } else if (kind == Kind::keep) {
      kept = values;
    } else {
      values = kept;
    }
  }
}

/// A warp takes a run of positions, which may weave the columns of several phases, and some units
/// of channels in turn. load(place, unit, rows) gives a unit's first values. `await` comes once
/// before those calls, and `unload` once after them.
template <bool IsMap, int Warps, class Await, class Load, class Unload>
__device__ __forceinline__ void finish(const Job& job, Tile tile, int warp, const Terms* terms,
                                       Await await, Load load, Unload unload) {
  const int weave = 1 << job.weave_bits;
  const int runs = max(job.tile_rows * weave / item_positions, 1);
  const int run_bits = __ffs(runs) - 1;
  const int sharing = max(Warps >> run_bits, 1);  // The warps that have the same run.
  const int sub_phase = ptx::fresh_lane() & (weave - 1);
  bool is_loaded = false;
#pragma unroll 1
  for (int run = warp & (runs - 1); run < runs; run += Warps) {
    Job::Spot at[spots];
    int rows[spots];
    unrolled<spots>([&](int s) {
      const int row = (run * item_positions + 32 * s + ptx::fresh_lane()) >> job.weave_bits;
      at[s] = job.spot_of(tile, row, sub_phase);
      rows[s] = min(row, job.tile_rows - 1);
    });
    if (run < Warps) await();
#pragma unroll 1
    for (int first_unit = (warp >> run_bits) * weave; first_unit * unit < job.tile_columns;
         first_unit += sharing * weave) {
      const auto [first_channel, phase] = job.columns_of(tile, first_unit);
      if (first_channel >= job.channels) break;
      Place place{first_channel, min(job.channels - first_channel, unit), {}};
      unrolled<spots>([&, first_phase = phase](int s) {
        place.at[s] = {at[s].sample, at[s].position + first_phase};
      });
      Values values = load(place, first_unit + sub_phase, rows);
      is_loaded = run + Warps >= runs && (first_unit + sharing * weave) * unit >= job.tile_columns;
      if (is_loaded) unload();
      run_instructions<IsMap>(job, place, terms + std::ptrdiff_t{first_unit} * unit, values);
    }
  }
  if (!is_loaded) unload();
}

}  // namespace atrous::cuda::wides
