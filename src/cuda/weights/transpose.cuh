// The quick way for a block to pack plain 16-bit weights. A warp loads whole chunks of their rows,
// and a transposing store sends each column to its input channel and tap.
#pragma once

#include "cuda/core/tiles.cuh"
#include "cuda/weights/prepare.cuh"

namespace atrous::cuda {

/// A column is one input channel's tap. A warp's load covers eight rows of a strip.
inline constexpr int strip_columns = 32;

/// A warp's way through one worker's rows, as many strips at a time as make 16 loads.
template <bool Folded>
class WeightTransposer {
  static constexpr int warp_groups = Folded ? 1 : 2;  // Of eight rows.
  static constexpr int groups = 4 * warp_groups;
  static constexpr int strips = 16 / groups;

 public:
  static constexpr int columns = strips * strip_columns;

  __device__ WeightTransposer(const Preparation& work, int worker, PackedWeights packed)
      : work_(work),
        packed_(packed.from_chunk(64 * worker)),
        spare_(packed.chunk(work.plan.tile_rows)) {
    const plan::ConvPlan& plan = work.plan;
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      const int row = group % warp_groups * 8 + lane_index() / 4;
      const int channel = plan::channels_of_warp(4 * worker + group / warp_groups,
                                                 plan.warp_channels, plan.channel_step)
                              .at(row);
      rows_[group] = min(channel, work.shape.out_channels - 1) * row_length();
    }
  }

  __device__ void transpose(int first_column) const {
    const int lane = lane_index();
    Words chunks[strips][groups];
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      const int column = first_column + strip * strip_columns + lane % 4 * 8;
      const auto* from = static_cast<const std::uint16_t*>(work_.pack.weight.data) + column;
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        chunks[strip][group] = {};
        ptx::load_cached_if(column < row_length(),
                            reinterpret_cast<std::uintptr_t>(from + rows_[group]),
                            chunks[strip][group]);
      }
    }
#pragma unroll
    for (int strip = 0; strip < strips; ++strip)
      store(first_column + strip * strip_columns + lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2,
            chunks[strip]);
  }

 private:
  __device__ int row_length() const { return work_.shape.in_channels * work_.shape.taps; }

  /// Each lane says where one column goes.
  __device__ void store(int column, const Words (&chunks)[groups]) const {
    const plan::ConvPlan& plan = work_.plan;
    const auto [channel, tap] = work_.pack.taps.divide(column);
    const int place = work_.pack.order.place_of(channel);
    // Folded steps have two slots, and an odd kernel leaves slot 2 to share_tap_one.
    const int slot = tap + (Folded && tap > 1 ? work_.shape.taps & 1 : 0);
    const int chunk =
        plan::first_packed_chunk(plan, place >> 4, Folded ? slot >> 1 : slot, place >> 3 & 1) +
        (Folded ? (slot & 1) * 8 : 0) + (place & 7);
    // Columns beyond the last plane all go to one spare chunk.
    const bool exists = place >> 4 < plan.depth_steps;
    const SharedAddress to = exists ? packed_.chunk(chunk) : spare_;
    const int pitch = exists ? 64 / groups * plan::chunk_bytes : 0;
#pragma unroll
    for (int group = 0; group < groups; ++group)
      ptx::store_matrices<true>(to + group * pitch, chunks[group]);
  }

  const Preparation& work_;
  PackedWeights packed_;
  SharedAddress spare_;
  int rows_[groups];
};

/// In an odd folded kernel, the first step gives half of tap 1's weights to the second.
template <class T>
__device__ void share_tap_one(const plan::ConvPlan& plan, PackedWeights packed) {
  const int row = lane_index() / 8 * 16 + lane_index() % 8;
#pragma unroll 1
  for (int plane = warp_index(); plane < 2 * plan.depth_steps; plane += plan::consumer_warps) {
    const int chunk = plan::first_packed_chunk(plan, plane / 2, 0, plane % 2) + row;
    const SharedAddress first = packed.chunk(chunk + 8);
    const SharedAddress second = packed.chunk(chunk) + plan.step_weight_bytes;
    const Words whole = ptx::load_shared_chunk(first);
#pragma unroll
    for (const bool is_second : {false, true}) {
      ptx::store_shared_chunk(is_second ? second : first, make_chunk<T>([&](int i) {
                                return shared_weight<T>(element_of<T>(whole, i), is_second);
                              }));
    }
  }
}

/// Called by all consumers. The last warps go first, as the others may have had norms to do.
template <class T, bool Folded>
__device__ void transpose_weights(const Preparation& work, PackedWeights packed) {
  using Transposer = WeightTransposer<Folded>;
  const int worker_bits = work.plan.row_workers - 1;
  const int warp = plan::consumer_warps - 1 - warp_index();
  const Transposer transposer(work, warp & worker_bits, packed);
  const int columns = work.plan.depth_steps * chunk_elements<T> * 2 * work.shape.taps;
#pragma unroll 1
  for (int column = (warp >> worker_bits) * Transposer::columns; column < columns;
       column += (plan::consumer_warps >> worker_bits) * Transposer::columns)
    transposer.transpose(column);
  if (Folded && work.shape.taps % 2 == 1) {
    ptx::sync_threads(consumers_barrier, consumer_threads);
    share_tap_one<T>(work.plan, packed);
  }
}

}  // namespace atrous::cuda
