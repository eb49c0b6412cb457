// Applies a pass's steps. Each is looked at once for a whole bunch.
#pragma once

#include "cuda/core/launch.cuh"
#include "cuda/pass/bunch.cuh"
#include "cuda/pass/math.cuh"
#include "pass_terms.hpp"

namespace atrous::cuda::passes {

using pass::Step;
using pass::Terms;

template <bool IsHopper>
struct Overlap {
  static constexpr bool is_hopper = IsHopper;
};

/// Both back ends launch the same kernels.
template <auto Kernel, class Job>
void launch_pass(const Grid& grid, Backend backend, const Context& context, const Job& job) {
  if (backend == Backend::cuda_wgmma) return launch<Overlap<true>, Kernel>(grid, context, job);
  launch<Overlap<false>, Kernel>(grid, context, job);
}

/// In this order: the layer kernels read their inputs as soon as they are released.
__device__ inline void await_and_release() {
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
}

template <class T>
__device__ T* shared_memory() {
  extern __shared__ uint4 shared_chunks[];
  return reinterpret_cast<T*>(shared_chunks);
}

struct Reader {
  __device__ float operator()(Array array, int64_t index, float absent) const {
    return read_or(array, index, absent);
  }
};

__device__ inline Terms terms_of_row(const Step& step, Row row, int64_t channels) {
  return terms_of(step, row.sample, row.channel, channels, Reader{});
}

/// The terms of each step and row of a tile, in shared memory.
struct TermTable {
  Terms* entries;
  const pass::Steps& steps;

  static int bytes(const pass::Steps& steps, const Tiling& tiling) {
    return steps.count * tiling.rows * static_cast<int>(sizeof(Terms));
  }

  /// A warp takes a step, counted from `first_warp`. The block must synchronise afterwards.
  __device__ void fill(const Tiling& tiling, const Share& share, int first_warp = 0) const {
    const int warps = tiling.threads / 32;
    int index = warp_index() - first_warp;
    while (index < 0) index += warps;
#pragma unroll 1
    for (; index < steps.count; index += warps) {
#pragma unroll 1
      for (int row = lane_index(); row < share.rows; row += 32) {
        entries[row * steps.count + index] =
            terms_of_row(steps.list[index], tiling.row(share, row), tiling.channels.value());
      }
    }
  }

  [[nodiscard]] __device__ auto of_row(int row) const {
    return [own = entries + row * steps.count](int index) { return own[index]; };
  }
};

template <int Quads>
__device__ __forceinline__ Bunch<Quads> read_operand(const Step& step, DataType type, Row row,
                                                     const Place<Quads>& place) {
  const void* const start = row_start(step.operand, type, row);
  if (!step.is_stretched) return fetch(start, type, place).unpack(type);
  const float value = read_or({start, type}, 0, 0);
  Bunch<Quads> bunch;
  unrolled<bunch.size>([&](int i) { bunch.at[i] = value; });
  return bunch;
}

/// terms_of_step(index) gives the row's terms. Values outside the row become anything.
template <int Quads, class TermsOfStep>
__device__ __forceinline__ void apply_steps(const pass::Steps& steps, DataType type, Row row,
                                            const Place<Quads>& place, TermsOfStep terms_of_step,
                                            Bunch<Quads>& bunch) {
#pragma unroll 1
  for (int index = 0; index < steps.count; ++index) {
    const Step& step = steps.list[index];
    const Terms terms = terms_of_step(index);
    if (step.kind == Step::Kind::scale || step.kind == Step::Kind::normalize) {
      if (step.kind == Step::Kind::normalize && step.statistics == pass::Statistics::position) {
        place.pinned().gather(step.moments + row.sample * place.length,
                              [&](int i, pass::Moments moments) {
                                bunch.at[i] = (bunch.at[i] - moments.mean) * moments.inv_std;
                              });
      }
      bunch.change([&](float x, int) { return fmaf(x - terms.mean, terms.scale, terms.shift); });
      continue;
    }
    // An operand takes the values' place for its activation, whose code then exists once.
    Bunch<Quads> kept;
    const bool has_operand = step.kind != Step::Kind::activate;
    if (has_operand) {
      kept = bunch;
      bunch = read_operand(step, type, row, place.pinned());
    }
    if (!step.activation.is_identity()) {
      pass::with_definition<GpuMath>(step.activation, terms.scale, terms.shift, [&](auto function) {
        bunch.change([&](float x, int) { return function.value(x); });
      });
    }
    if (step.kind == Step::Kind::add) {
      bunch.change([&](float x, int i) { return kept.at[i] + x; });
    } else if (has_operand) {
      bunch.change([&](float x, int i) { return kept.at[i] * x; });
    }
  }
}

/// The values at a place, with its padding, from what was fetched of x.
template <int Quads, class TermsOfStep>
__device__ __forceinline__ Bunch<Quads> evaluate(const pass::Values& values, Row row,
                                                 const Place<Quads>& place,
                                                 TermsOfStep terms_of_step,
                                                 const Fetched<Quads>& x) {
  Bunch<Quads> bunch = x.unpack(values.type);
  apply_steps(values.steps, values.type, row, place, terms_of_step, bunch);
  if (place.padding == Padding::zeros && place.inside != place.everything) {
    bunch.change([&](float value, int i) { return place.has(i) ? value : 0; });
  }
  return bunch;
}

}  // namespace atrous::cuda::passes
