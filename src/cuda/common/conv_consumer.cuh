// The convolution kernel's consumers: they multiply a tile's stages, and between stages finish the
// previous tile's results.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/ring.cuh"
#include "cuda/common/sums.cuh"
#include "cuda/common/unfold.cuh"

namespace atrous::cuda {

/// A worker's way through the ring.
template <class Engine>
class StageMultiplier {
 public:
  __device__ StageMultiplier(const ConvWork& work, Ring ring, int worker, int row_worker,
                             int column_worker)
      : work_(work),
        ring_(ring),
        worker_(worker),
        weights_offset_(work.plan.weights_offset + row_worker * Engine::rows * plan::chunk_bytes),
        input_offset_(plan::plane_lead_bytes +
                      column_worker * work.plan.worker_length * plan::chunk_bytes) {
    if (worker == 1) Engine::end_turn(worker);
  }

  __device__ void begin_tile() { weights_ = weights_at(ring_.end()); }

  /// The stage's matrix instructions may still be running on return.
  template <class Sums>
  __device__ void start(Sums& sums, bool is_narrow) {
    const plan::ConvPlan& plan = work_.plan;
    if (!plan.resident) weights_ = weights_at(ring_.data());
    unsigned input = Engine::input_operand(ring_.data() + input_offset_, plan.plane_bytes);
    int hop = steps_left_ > 0 ? work_.hop_rows : work_.first_hop_rows;
    if (steps_left_ <= 0) steps_left_ = plan.steps;
    int steps = steps_left_ < plan.steps_per_stage ? steps_left_ : plan.steps_per_stage;
    steps_left_ -= steps;
    const auto multiply = [&]<bool Narrow>() {
#pragma unroll 1
      do {
        Engine::template multiply<Narrow>(sums, weights_, input);
        weights_ += 2 * plan.weight_plane_chunks * Engine::row_step;
        input += hop * Engine::row_step;
        hop = work_.hop_rows;
      } while (--steps != 0);
    };
    ring_.await_full();
    Engine::await_turn(worker_);
    if (is_narrow) {
      multiply.template operator()<true>();
    } else {
      multiply.template operator()<false>();
    }
    Engine::end_turn(worker_);
  }

  template <class Sums>
  __device__ void end(Sums& sums) {
    Engine::await_all(sums);
    release();
  }

  __device__ void skip() {
    ring_.await_full();
    Engine::await_turn(worker_);
    Engine::end_turn(worker_);
    release();
  }

 private:
  __device__ unsigned weights_at(SharedAddress base) const {
    return Engine::weights_operand(base + weights_offset_,
                                   work_.plan.weight_plane_chunks * plan::chunk_bytes);
  }

  __device__ void release() {
    ring_.mark_empty();
    ring_.advance();
  }

  const ConvWork& work_;
  Ring ring_;
  int worker_;
  int weights_offset_;
  int input_offset_;
  unsigned weights_ = 0;
  int steps_left_ = 0;
};

template <class Arch, class T, class Form, bool Plain, class Finisher>
__device__ __forceinline__ void consume_conv_stages(const ConvParams<Finisher>& params, Ring ring,
                                                    int warp) {
  using Engine = typename Arch::template ConvEngine<T, Form::columns>;
  using Sums = float[Engine::fragments][Form::columns / 2];
  constexpr int groups = Form::folded ? 1 : 2 * Engine::fragments;
  constexpr int warp_channels = 8 * groups;
  const ConvWork& work = params.work;
  const plan::ConvPlan& plan = work.plan;
  const int worker = warp / Engine::warps;
  const int row_worker = worker & (plan.row_workers - 1);
  const int column_worker = worker >> (plan.row_workers / 2);  // Divides by 1, 2 or 4.
  const int warp_channel = row_worker * Engine::rows + warp % Engine::warps * warp_channels;
  StageMultiplier<Engine> multiplier(work, ring, worker, row_worker, column_worker);
  Epilogue<Arch, T, groups, Form::columns, Plain, Finisher> epilogue(
      params, ring.end() + warp * plan.buffer_bytes);

  float biases[groups]{};
  int biased_tile = -1;
  for (int index = static_cast<int>(blockIdx.x); index < work.tiles;
       index += static_cast<int>(gridDim.x)) {
    const Tile tile = work.tile_at(index);
    const int stretch = tile.length_tile * plan.column_workers + column_worker;
    const int worker_channel = tile.channel_tile * plan.tile_channels + row_worker * Engine::rows;
    if (stretch >= work.stretches_per_sample || worker_channel >= work.shape.out_channels) {
#pragma unroll 1
      for (int stage = 0; stage < work.stages; ++stage) multiplier.skip();
      continue;
    }
    Patch patch{
        .sample = tile.sample,
        .first_channel = tile.channel_tile * plan.tile_channels + warp_channel,
        .position = std::int64_t{stretch} * plan.worker_length,
        .length = stretch + 1 < work.stretches_per_sample ? plan.worker_length : work.last_length,
        .stretch = tile.sample * work.stretches_per_sample + stretch};
    patch.channels = work.shape.out_channels - patch.first_channel;
    if (tile.channel_tile != biased_tile) {
      biased_tile = tile.channel_tile;
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        const int channel = patch.first_channel + 8 * group + lane_index() / 4;
        biases[group] = params.finisher.bias_of(min(channel, work.shape.out_channels - 1));
      }
    }
    epilogue.expect(patch);

    Sums sums{};
    Sums totals{};
    auto& results = Form::split ? totals : sums;
    start_rows(results, biases);
    const bool is_narrow =
        !Form::folded && Engine::narrow_columns > 0 && patch.length <= Engine::narrow_columns;
    multiplier.begin_tile();
    epilogue.accompany(
        [&] {
          if constexpr (Form::split) zero(sums);
          multiplier.start(sums, is_narrow);
        },
        [&] {
          multiplier.end(sums);
          if constexpr (Form::split) add(sums, totals);
        });
    if (patch.channels <= 0) continue;
    if constexpr (Form::folded) unfold(results[0], work.shape.dilation);
    epilogue.take(results);
  }
  epilogue.end();
}

}  // namespace atrous::cuda
