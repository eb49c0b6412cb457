// What the weight-gradient kernel's producers and consumers both know.
#pragma once

#include <utility>

#include "cuda/core/ring.cuh"
#include "cuda/pointwise/elementwise.cuh"
#include "cuda/weight_gradient/prestage.cuh"
#include "plan/weight_gradient_plan.hpp"

namespace atrous::cuda {

struct WeightGradientParams {
  plan::ConvShape shape;
  plan::WeightGradientPlan plan;
  Source x;
  Source dy;
  Prologue prologue;
  bool wants_bias;
  float* partials;
  Divisor length_stages;
  Prestaged prestaged;
  /// The consumers wait for the producers, and the memory for both, so a pass over dx rides along.
  ElementwiseJob<StatisticsGradient> rider;
  int first_rider_item = 0;
  int end_rider_item = 0;
};

/// A block's patch of the weights and its share of the positions.
class GradientBlock {
 public:
  __device__ explicit GradientBlock(const WeightGradientParams& params) : params_(params) {
    const plan::WeightGradientPlan& plan = params.plan;
    unsigned rest = blockIdx.x;
    const auto take = [&](unsigned count) {
      return static_cast<int>(std::exchange(rest, rest / count) % count);
    };
    first_tap = take(plan.tap_patches) * plan.patch_taps;
    first_channel = take(plan.group_patches) * plan.patch_groups * plan::fragment_channels;
    first_column = take(plan.column_patches) * plan.tile.columns;
    split = static_cast<int>(rest);
    stretches_ = static_cast<int>(params.shape.batch * plan.length_stages);
    stages = ceil_div(stretches_ - split, plan.splits) * params.shape.products;
  }

  struct Stage {
    int sample;
    std::int64_t position;
    int product;
  };

  template <bool Split>
  __device__ Stage stage_at(int index) const {
    // Backwards, as the previous kernel left the end in the L2 cache.
    const int stretch = stretches_ - 1 - (Split ? index / 3 : index) * params_.plan.splits - split;
    const auto [sample, along] = params_.length_stages.divide(stretch);
    return {sample, std::int64_t{along} * params_.plan.stage_length, Split ? index % 3 : 0};
  }

  __device__ float* partial_row(std::int64_t row) const {
    return params_.partials + split * params_.plan.partial_floats +
           row * params_.plan.padded_columns + first_column;
  }

  int first_tap;
  int first_channel;
  int first_column;
  int split;
  int stages;

 private:
  const WeightGradientParams& params_;
  int stretches_;
};

/// A slot holds its planes, and then its bands.
__device__ inline Plane slot_plane(const Ring& slot, const plan::WeightGradientPlan& plan,
                                   int index) {
  return Plane::behind_lead(slot.data()).moved_by(index * plan.plane_bytes);
}
__device__ inline Band slot_band(const Ring& slot, const plan::WeightGradientPlan& plan,
                                 int index) {
  return {slot.data() + plan.planes * plan.plane_bytes + index * plan.band_bytes};
}

/// Half a warp reads 64 bytes from each of two neighbouring fp32 planes: they must differ in banks.
template <class T>
__device__ int plane_skew(int plane) {
  return sizeof(T) == 4 ? (plane & 1) * 64 : 0;
}

}  // namespace atrous::cuda
