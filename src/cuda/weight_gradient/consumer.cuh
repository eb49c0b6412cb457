// The weight-gradient kernel's consumers: they multiply every stage into one set of sums.
#pragma once

#include "cuda/core/ring.cuh"
#include "cuda/core/sums.cuh"
#include "cuda/weight_gradient/work.cuh"

namespace atrous::cuda {

/// Reads 16 channels by 32 bytes of positions out of planes, as a matrix instruction's rows.
template <class T>
struct FragmentReader {
  static constexpr int positions = 2 * chunk_elements<T>;

  __device__ static int lane_offset(int plane_bytes) {
    const int lane = lane_index();
    return sizeof(T) == 4
               ? lane / 8 * plane_bytes - plane_skew<T>(lane / 8) + lane % 4 * plan::chunk_bytes +
                     lane / 4 % 2 * 8
               : lane / 8 % 2 * plane_bytes + (lane % 8 + lane / 16 * 8) * plan::chunk_bytes;
  }

  __device__ static Words read(SharedAddress from) {
    if constexpr (sizeof(T) == 4) {
      const uint2 near = ptx::load_shared_pair(from);
      const uint2 far = ptx::load_shared_pair(from + 4 * plan::chunk_bytes);
      return {{near.x, near.y, far.x, far.y}};
    } else {
      return ptx::load_matrices<true>(from);
    }
  }

  /// Zeroes a fragment from position `count` on.
  __device__ static void keep_first(Words& fragment, int count) {
    constexpr int per_word = 4 / element_bytes<T>;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int kept = count - (lane_index() % 4 * per_word + i / 2 * chunk_elements<T>);
      fragment.at[i] &= kept >= per_word ? ~0U : kept > 0 ? 0xffffU : 0;
    }
  }

  /// The channel in this lane's upper or lower row. fp32 pairs neighbours, to read both at once.
  __device__ static int channel(int half) {
    return sizeof(T) == 4 ? lane_index() / 4 * 2 + half : lane_index() / 4 + 8 * half;
  }
};

template <class Arch, class T, int Columns, int Fragments, bool Split>
__device__ void consume_gradient_stages(const WeightGradientParams& params, Ring ring, int warp) {
  using Engine = typename Arch::template GradientEngine<T>;
  using Reader = FragmentReader<T>;
  static_assert(Columns <= 2 * plan::producer_warps * plan::band_channels,
                "a producer sums two bands");
  const plan::ConvShape& shape = params.shape;
  const plan::WeightGradientPlan& plan = params.plan;
  const GradientBlock block(params);
  const auto group_of = [&](int f) { return (f * plan::consumer_warps + warp) / plan.patch_taps; };
  const auto tap_of = [&](int f) { return (f * plan::consumer_warps + warp) % plan.patch_taps; };

  // A spare fragment repeats the last group, and is dropped at the end.
  int offsets[Fragments];
#pragma unroll
  for (int f = 0; f < Fragments; ++f) {
    const int plane = min(group_of(f), plan.patch_groups - 1) * (plan.planes / plan.patch_groups);
    offsets[f] = plan::plane_lead_bytes + plane * plan.plane_bytes +
                 tap_of(f) * shape.dilation * plan::chunk_bytes +
                 Reader::lane_offset(plan.plane_bytes);
  }

  using RiderItem =
      ElementwiseItem<T, plan::WarpTile{Columns, Fragments}.rider_chunks(), StatisticsGradient>;
  constexpr bool has_rider = plan::takes_rider(Arch::is_hopper, Split);
  int rider_item =
      params.first_rider_item + static_cast<int>(blockIdx.x) * plan::consumer_warps + warp;
  const int rider_stride = static_cast<int>(gridDim.x) * plan::consumer_warps;

  float sums[Fragments][Columns / 2]{};
  float totals[Fragments][Columns / 2]{};
  for (int index = 0; index < block.stages; ++index, ring.advance()) {
    const auto length = static_cast<int>(min(
        std::int64_t{plan.stage_length}, shape.out_length - block.stage_at<Split>(index).position));
    const Band bands = slot_band(ring, plan, 0);
    if constexpr (Split) zero(sums);
    const bool rides = has_rider && rider_item < params.end_rider_item;
    RiderItem rider;
    if (rides) rider.template load<true>(params.rider, rider_item);
    ring.await_full();
    // Two sets of registers: one is read while the tensor cores use the other.
    Words activations[2][Fragments];
    const auto multiply_from = [&](int first, bool passes_the_end) {
#pragma unroll
      for (int set = 0; set < 2; ++set) {
        const int position = first + set * Reader::positions;
#pragma unroll
        for (int f = 0; f < Fragments; ++f) {
          activations[set][f] =
              Reader::read(ring.data() + offsets[f] + position * plan::chunk_bytes);
          // Past its end dy is zeros, but the early taps still see x, and 0 * NaN is NaN.
          if (passes_the_end) Reader::keep_first(activations[set][f], length - position);
        }
        Engine::multiply(sums, activations[set], bands.from_position<T>(position), plan.band_bytes);
        Engine::await_all_but_last();
      }
    };
    const int whole = length & -(2 * Reader::positions);
#pragma unroll 1
    for (int first = 0; first < whole; first += 2 * Reader::positions) multiply_from(first, false);
    if (whole < length) multiply_from(whole, true);
    Engine::await_all(sums);
    ring.mark_empty();
    if constexpr (Split) add(sums, totals);
    if (rides) rider.finish(params.rider);
    rider_item += rides ? rider_stride : 0;
  }

  ptx::release_next_kernel();
  const auto& results = Split ? totals : sums;
#pragma unroll
  for (int i = 0; i < 2 * Fragments; ++i) {
    const int f = i / 2;
    const int tap = block.first_tap + tap_of(f);
    const int place =
        block.first_channel + group_of(f) * plan::fragment_channels + Reader::channel(i % 2);
    const int channel = params.x.order.channel_at(place);
    if (group_of(f) >= plan.patch_groups || tap >= shape.taps || channel >= shape.in_channels)
      continue;
    float* row = block.partial_row(std::int64_t{tap} * shape.in_channels + channel);
#pragma unroll
    for (int b = 0; b < Columns / 8; ++b) {
      const float* pair = results[f] + 4 * b + i % 2 * 2;
      reinterpret_cast<float2*>(row)[4 * b + lane_index() % 4] = {pair[0], pair[1]};
    }
  }
#pragma unroll 1
  for (; has_rider && rider_item < params.end_rider_item; rider_item += rider_stride) {
    RiderItem rider;
    rider.template load<true>(params.rider, rider_item);
    rider.finish(params.rider);
  }
}

}  // namespace atrous::cuda
