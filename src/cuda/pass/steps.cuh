// Applies a pass's steps. Each is looked at once for a whole bunch.
#pragma once

#include "cuda/core/launch.cuh"
#include "cuda/pass/access.cuh"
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

/// Layers run from a tensor's start to its end. A pass that runs backward starts with what the last
/// layer left in the L2 cache, and leaves there what the next one starts with.
__device__ inline unsigned block_from_end() { return gridDim.x - 1 - blockIdx.x; }

template <class T>
__device__ T* shared_memory() {
  extern __shared__ uint4 shared_chunks[];
  return reinterpret_cast<T*>(shared_chunks);
}

struct Reader {
  __device__ float operator()(Array array, int index, float absent) const {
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

  /// Each warp takes a step, from the first warp or the last. The block must then synchronise.
  __device__ void fill(const Tiling& tiling, const Share& share, bool from_last = false) const {
    const auto warps = static_cast<int>(blockDim.x / 32);
    const int first = from_last ? warps - 1 - warp_index() : warp_index();
#pragma unroll 1
    for (int index = first; index < steps.count; index += warps) {
#pragma unroll 1
      for (int i = lane_index(); i < share.rows; i += 32) {
        row(i)[index] =
            terms_of_row(steps.list[index], tiling.row(share, i), tiling.channels.value());
      }
    }
  }

  [[nodiscard]] __device__ Terms* row(int index) const {
    const int first = index * steps.count;
    return entries + first;
  }
  [[nodiscard]] __device__ auto of_row(int row_index) const {
    return [own = row(row_index)](int index) { return own[index]; };
  }
};

/// Whether the steps suit wide bunches: each needs only its terms.
inline bool are_plain(const pass::Steps& steps) {
  return std::all_of(steps.list.begin(), steps.list.begin() + steps.count, [](const Step& step) {
    if (step.kind == Step::Kind::normalize) return step.statistics != pass::Statistics::position;
    return step.kind == Step::Kind::activate || step.kind == Step::Kind::scale;
  });
}

/// Small tensors need more threads to keep a GPU busy.
inline bool suits_wide_bunches(const pass::Values& values) {
  return values.batch * values.channels * values.length >= 1 << 20 && are_plain(values.steps);
}

template <int Quads>
__device__ __forceinline__ Bunch<Quads> read_operand(const Step& step, const pass::Values& values,
                                                     Row row, const Place<Quads>& place) {
  if (!step.is_stretched) return fetch(step.operand, values, row, place).unpack(values.type);
  const float value = read_or({row_start(step.operand, values.type, row), values.type}, 0, 0);
  Bunch<Quads> bunch;
  unrolled<bunch.size>([&](int i) { bunch.at[i] = value; });
  return bunch;
}

template <int Quads>
__device__ __forceinline__ void activate(Activation activation, Terms terms, DataType type,
                                         Bunch<Quads>& bunch) {
  const auto apply = [&](auto function) {
    bunch.change([&](float x, int) { return function.value(x); });
  };
  if (activation.kind == Activation::Kind::snake && type != DataType::f32) {
    apply(pass::Snake<CoarseGpuMath>{terms.scale, terms.shift});
  } else {
    pass::with_definition<GpuMath>(activation, terms.scale, terms.shift, apply);
  }
}

/// Applies steps to a row with the type and channels of `values`. terms_of_step(index) gives the
/// row's terms. Values that are not defined become anything.
template <int Quads, class TermsOfStep>
__device__ __forceinline__ void apply_steps(const pass::Steps& steps, const pass::Values& values,
                                            Row row, const Place<Quads>& place,
                                            TermsOfStep terms_of_step, Bunch<Quads>& bunch) {
  constexpr bool is_plain = Quads == wide_quads;
#pragma unroll 1
  for (int index = 0; index < steps.count; ++index) {
    const Step& step = steps.list[index];
    const Terms terms = terms_of_step(index);
    if (step.kind == Step::Kind::scale || step.kind == Step::Kind::normalize) {
      if (!is_plain && step.kind == Step::Kind::normalize &&
          step.statistics == pass::Statistics::position) {
        const pass::Moments* const table = step.moments + row.sample * place.length;
        place.pinned().gather(table, [&](int i, pass::Moments moments) {
          bunch.at[i] = (bunch.at[i] - moments.mean) * moments.inv_std;
        });
      }
      bunch.change([&](float x, int) { return fmaf(x - terms.mean, terms.scale, terms.shift); });
      continue;
    }
    // An operand takes the values' place for its activation, whose code then exists once.
    const Bunch<Quads> kept = bunch;
    const bool has_operand = !is_plain && step.kind != Step::Kind::activate;
    if (has_operand) bunch = read_operand(step, values, row, place.pinned());
    if (!has_operand || !step.activation.is_identity()) {
      activate(step.activation, terms, values.type, bunch);
    }
    if (!has_operand) continue;
    if (step.kind == Step::Kind::add) {
      bunch.change([&](float x, int i) { return kept.at[i] + x; });
    } else {
      bunch.change([&](float x, int i) { return kept.at[i] * x; });
    }
  }
}

/// The values at a place, from what was fetched of x.
template <int Quads, class TermsOfStep>
__device__ __forceinline__ Bunch<Quads> evaluate(const pass::Values& values, Row row,
                                                 const Place<Quads>& place,
                                                 TermsOfStep terms_of_step,
                                                 const Fetched<Quads>& x) {
  Bunch<Quads> bunch = x.unpack(values.type);
  apply_steps(values.steps, values, row, place, terms_of_step, bunch);
  return bunch;
}

}  // namespace atrous::cuda::passes
