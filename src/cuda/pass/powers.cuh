// Sums from which moments follow.
#pragma once

#include "cuda/pass/bunch.cuh"

namespace atrous::cuda::passes {

/// The sums of some values and of their squares. As doubles, they survive |mean| >> std.
struct alignas(16) Powers {
  double sum = 0;
  double squares = 0;

  __device__ void add(const Powers& other) {
    sum += other.sum;
    squares += other.squares;
  }
  __device__ void add(float value) {
    const double wide = value;
    add({wide, wide * wide});
  }

  /// Sums floats about the bunch's first value, which must be inside.
  template <int Quads>
  __device__ __forceinline__ void add(Bunch<Quads> bunch, const Place<Quads>& place) {
    const float first = bunch.at[0];
    place.fill_undefined(bunch, first);
    float distances = 0;
    float squared = 0;
    unrolled<bunch.size - 1>([&](int i) {
      const float distance = bunch.at[i + 1] - first;
      distances += distance;
      squared = fmaf(distance, distance, squared);
    });
    const double pivot = first;
    const double total = __popc(place.defined) * pivot + distances;
    add({total, squared + pivot * (total + distances)});
  }

  [[nodiscard]] __device__ pass::Moments moments(double inverse_count, float eps) const {
    const double mean = sum * inverse_count;
    const auto variance = static_cast<float>(squares * inverse_count - mean * mean);
    return {static_cast<float>(mean), __frsqrt_rn((variance < 0 ? 0 : variance) + eps)};
  }
};

/// The sum over a block's threads, in its first.
__device__ inline Powers sum_over_block(Powers own) {
  __shared__ double2 of_warps[max_threads / 32];
  own = {sum_over_lanes(own.sum), sum_over_lanes(own.squares)};
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = {own.sum, own.squares};
  __syncthreads();
  for (unsigned warp = 1; threadIdx.x == 0 && warp < blockDim.x / 32; ++warp) {
    own.add({of_warps[warp].x, of_warps[warp].y});
  }
  return own;
}

}  // namespace atrous::cuda::passes
