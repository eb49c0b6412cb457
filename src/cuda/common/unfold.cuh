// Undoes the folding of two taps into one matrix instruction. See plan/conv_plan.hpp.
#pragma once

#include "cuda/common/element.cuh"

namespace atrous::cuda {

/// Adds the odd taps' rows to the even taps' rows, `dilation` columns to the left.
template <int Count>
__device__ void unfold(float (&sums)[Count], int dilation, SharedAddress buffer) {
  constexpr int blocks = Count / 4;
  constexpr int segment = plan::fold_segment(2 * Count) / 8;
  const SharedAddress own =
      buffer + lane_index() / 4 * plan::fold_pitch(2 * Count) + lane_index() % 4 * 8;
  const SharedAddress ahead = own + 4 * dilation;
#pragma unroll
  for (int first = 0; first < blocks; first += segment) {
#pragma unroll
    for (int b = 0; b < segment + plan::max_folded_dilation / 8 && first + b < blocks; ++b) {
      ptx::store_shared_pair(own + 32 * b, sums[4 * (first + b) + 2], sums[4 * (first + b) + 3]);
    }
    __syncwarp();
    const auto add = [&](auto load_pair) {
#pragma unroll
      for (int b = 0; b < segment; ++b) {
        const uint2 odd = load_pair(ahead + 32 * b);
        sums[4 * (first + b)] += __uint_as_float(odd.x);
        sums[4 * (first + b) + 1] += __uint_as_float(odd.y);
      }
    };
    if (dilation % 2 == 0) {
      add([](SharedAddress at) { return ptx::load_shared_pair(at); });
    } else {
      add([](SharedAddress at) {
        return uint2{ptx::load_shared<4>(at), ptx::load_shared<4>(at + 4)};
      });
    }
    __syncwarp();
  }
}

}  // namespace atrous::cuda
