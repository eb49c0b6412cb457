// Batch statistics from the sums that a layer's epilogue left, added in a fixed order.
#pragma once

#include "cuda/pointwise/statistics.cuh"
#include "layer_links.hpp"

namespace atrous::cuda {

inline constexpr int total_warps = 16;

struct TotalParams {
  MeasuredSums measured;
  PartialMoments total;  // Of one part. Its sums are optional,
  double* moments;       // as are these: means, then variances.
  std::int64_t* batches_tracked;
};

/// A block to a channel.
template <class Arch>
__global__ void __launch_bounds__(32 * total_warps) total_kernel(const TotalParams params) {
  ptx::await_previous_kernel();
  ptx::release_next_kernel();  // In this order: see await_inputs.
  const int parts = params.measured.parts;
  const MomentSums* const sums = params.measured.data + std::int64_t{blockIdx.x} * parts;
  double2 total{0, 0};
#pragma unroll 8
  for (auto part = static_cast<int>(threadIdx.x); part < parts; part += 32 * total_warps) {
    const MomentSums own = sums[part];
    total.x += own.values;
    total.y += own.squares;
  }
  total = sum_over_block<total_warps>(total);
  if (threadIdx.x != 0) return;
  if (blockIdx.x == 0 && params.batches_tracked != nullptr) ++*params.batches_tracked;
  if (params.total.sums != nullptr) params.total.sums[blockIdx.x] = total;
  if (params.moments == nullptr) return;
  const Moments moments = params.total.moments_of(total);
  params.moments[blockIdx.x] = moments.mean;
  params.moments[gridDim.x + blockIdx.x] = moments.variance;
}

template <class Arch>
void launch_total(std::int64_t channels, const TotalParams& params, const Context& context) {
  launch<Arch, total_kernel<Arch>>({channels, 32 * total_warps}, context, params);
}

}  // namespace atrous::cuda
