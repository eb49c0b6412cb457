// A step's convolution in tf32, for an operand or weights that fp16 cannot hold. It reads the
// caller's own weights and multiplies no zero tap, so NaN and infinity reach only what they should.
#pragma once

#include "cuda/chain/weight_ring.cuh"
#include "cuda/core/parameter.cuh"

namespace atrous::cuda::chains {

/// The block synchronises before it reads the staged floats, and after.
template <int Fold>
__device__ __forceinline__ void multiply_wide(Values& sums, const StepDetails& step,
                                              const Share<Fold>& share, const Shared& shared) {
  const WeightLayout& layout = step.layout;
  for_each_value(groups, [&](int i) { sums[i] = 0; });
  __syncthreads();
#pragma unroll 1
  for (int octet = 0; octet < step.in_channels; octet += 8) {
    const int input = octet + lane_index() % 4;
#pragma unroll 1
    for (int tap = 0; tap < layout.kernel_size; ++tap) {
      const auto weight_at = [&](int i) {
        const int row = share.channel(i % 2);
        const int channel = input + i / 2 * 4;
        const bool exists = row < step.out_channels && channel < step.in_channels;
        return Parameter(step.weight, (row * step.in_channels + channel) * layout.kernel_size + tap,
                         exists);
      };
      const Parameter loaded[4]{weight_at(0), weight_at(1), weight_at(2), weight_at(3)};
      const Words weights =
          make_chunk<float>([&](int i) { return ptx::round_to_tf32(loaded[i].value()); });
      const int first =
          lane_index() / 4 * Fold + share.parity + step.taps.first + tap * layout.spacing;
#pragma unroll
      for (int i = 0; i < thread_values; i += 4) {
        const int cell = min(max(first + Share<Fold>::cell_of(i), 0), columns * Fold - 1);
        const float* const near = shared.operand + input * float_row<Fold> + cell;
        ptx::mma<float>(sums + i, weights, __float_as_uint(ptx::round_to_tf32(near[0])),
                        __float_as_uint(ptx::round_to_tf32(near[4 * float_row<Fold>])));
      }
    }
  }
  __syncthreads();
}

/// Lets a step's packed weights go by, and leaves the ring as `multiply` does.
__device__ inline void skip_weights(const Step& step, WeightRing& ring) {
  ring.refill();
  ring.await();
#pragma unroll 1
  for (int turn = step.turns_per_fill; turn < step.turns; turn += step.turns_per_fill) {
    __syncthreads();
    ring.refill();
    ring.await();
  }
}

}  // namespace atrous::cuda::chains
