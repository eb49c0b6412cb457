// A step's pointwise operations, on a tile's values in their registers.
#pragma once

#include "cuda/chain/registers.cuh"
#include "cuda/core/parameter.cuh"
#include "cuda/pass/quick_math.cuh"
#include "pass_activations.hpp"

namespace atrous::cuda::chains {

template <class Function>
__device__ float activated(Function function, float x) {
  return function.value(x);
}
__device__ inline float activated(Relu /*function*/, float x) { return ptx::relu(x); }
// As in PyTorch, GELU's gate cancels to zero. So a dead channel does not leave fp16's range.
__device__ inline float activated(pass::Gelu<QuickMath> /*function*/, float x) {
  // The normal distribution's tail to within 3e-7, by a minimax fit that keeps falling.
  const float tail =
      QuickMath::exp2(QuickMath::polynomial(fabsf(x), -1.F, -1.15109134F, -0.459254682F,
                                            -0.0525612347F, 0.00739750965F, -0.000520458329F));
  return fmaf(fabsf(x), 0.5F - tail, x / 2);
}
__device__ inline float activated(pass::GeluTanh<QuickMath> function, float x) {
  return x * (1 - function.gate(-x));
}

template <int Fold>
class PointwiseRunner {
 public:
  __device__ PointwiseRunner(const Job& job, const StepDetails& step, const Share<Fold>& share)
      : job_(job), step_(step), share_(share) {}

  __device__ __forceinline__ void on_inputs(int index, Values& values, int group_count) const {
    run(job_.pointwise.list[index], values, group_count, step_.in_channels, &StepCells::inputs);
  }
  __device__ __forceinline__ void on_results(int index, Values& values, int group_count) const {
    run(job_.pointwise.list[index], values, group_count, step_.out_channels, &StepCells::results);
  }

 private:
  __device__ __forceinline__ void run(const Pointwise& operation, Values& values, int group_count,
                                      int channels, Cells StepCells::* cells) const {
    if (operation.kind == Pointwise::Kind::activate) {
      activate(operation, values, group_count, channels);
    } else if (operation.kind == Pointwise::Kind::scale) {
      for_each_value(group_count, [&](int i) {
        values[i] = fmaf(values[i], operation.factor, operation.offset);
      });
    } else {
      mask(operation, values, group_count, cells);
    }
  }

  __device__ __forceinline__ void activate(const Pointwise& operation, Values& values,
                                           int group_count, int channels) const {
    pass::with_definition<QuickMath>(operation.activation, 0, 0, [&](auto function) {
      decltype(function) of_half[2]{function, function};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int index =
            operation.shares_weights ? 0 : min(ptx::pinned(share_.channel(half)), channels - 1);
        if constexpr (requires { function.weight; }) {
          of_half[half].weight = Parameter(operation.weight(), index).value(1);
        }
        if constexpr (requires { function.gain; }) {
          of_half[half].gain = QuickMath::reciprocal(Parameter(operation.beta(), index).value() +
                                                     operation.activation.slope);
        }
      }
      for_each_value(group_count,
                     [&](int i) { values[i] = activated(of_half[half_of(i)], values[i]); });
    });
  }

  /// Each lane loads a column of each group, and passes it to those that hold it.
  __device__ __forceinline__ void mask(const Pointwise& operation, Values& values, int group_count,
                                       Cells StepCells::* part) const {
    // Pinned, or all steps would work out a mask's cells, and keep them in registers.
    const Tile tile = job_.tile(ptx::pinned(static_cast<int>(blockIdx.x)));
    const Cells cells = StepCells::of(step_, tile, Fold).*part;
    const int stride = job_.stride.value();
    const Array row = operation.mask_in(tile, stride);
    const int lane = ptx::pinned(lane_index());
    float loaded[groups];
    visit_type(row.type, [&]<class T>(T) {
      std::uint32_t words[groups]{};
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        const int cell = (group * group_columns + lane) * Fold + share_.parity;
        const T* const from = static_cast<const T*>(row.data) + std::int64_t{cell} * stride;
        ptx::load_bits_if<sizeof(T)>(cells.holds(cell), reinterpret_cast<std::uintptr_t>(from),
                                     words[group]);
      }
#pragma unroll
      for (int group = 0; group < groups; ++group) loaded[group] = element_of<T>(words[group], 0);
    });
    for_each_value(group_count, [&](int i) {
      if (half_of(i) != 0) return;
      const int holder = column_of(i) % group_columns + lane % 4 * 2;
      const float factor = __shfl_sync(all_lanes, loaded[column_of(i) / group_columns], holder);
      values[i] *= factor;
      values[i + 2] *= factor;
    });
  }

  const Job& job_;
  const StepDetails& step_;
  const Share<Fold>& share_;
};

}  // namespace atrous::cuda::chains
