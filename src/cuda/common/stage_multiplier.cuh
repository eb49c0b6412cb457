// A convolution worker's way through the ring: it takes turns at multiplying each stage's steps.
#pragma once

#include "cuda/common/conv_work.cuh"
#include "cuda/common/ring.cuh"

namespace atrous::cuda {

/// Which worker this warp belongs to, and where that lies in the tile.
template <class Engine>
struct Worker {
  int warp = warp_index();
  int index = warp / Engine::warps;
  int row;
  int column;

  __device__ explicit Worker(const plan::ConvPlan& plan)
      : row(index & (plan.row_workers - 1)),
        column(index >> (plan.row_workers / 2)) {}  // Divides by 1, 2 or 4.
};

template <class Arch, class Engine>
class StageMultiplier {
 public:
  __device__ StageMultiplier(const ConvWork& work, Ring ring, const Worker<Engine>& worker)
      : work_(work), ring_(ring), worker_(worker.index) {
    const plan::ConvPlan& plan = work.plan;
    first_input_ = Engine::input_operand(ring.data() + plan::plane_lead_bytes +
                                             worker.column * plan.worker_length * plan::chunk_bytes,
                                         plan.plane_bytes);
    first_weights_ =
        Engine::weights_operand((plan.resident ? ring.end() : ring.data()) + plan.weights_offset +
                                    worker.row * Engine::rows * plan::chunk_bytes,
                                plan.weight_plane_chunks * plan::chunk_bytes);
    open_stage();
  }

  __device__ void begin_tile() {
    if (work_.plan.resident) weights_ = first_weights_;
  }

  /// Starts a turn, whose matrix instructions may still be running on return.
  template <class Sums>
  __device__ void start(Sums& sums, bool is_narrow) {
    int steps = begin_turn();
    const auto multiply = [&]<bool Narrow>() {
#pragma unroll 1
      do {
        Engine::template multiply<Narrow>(sums, weights_, input_);
        weights_ += 2 * work_.plan.weight_plane_chunks * Engine::row_step;
        input_ += hop_ * Engine::row_step;
        hop_ = work_.hop_rows;
      } while (--steps != 0);
    };
    if (is_narrow) {
      multiply.template operator()<true>();
    } else {
      multiply.template operator()<false>();
    }
    Arch::end_turn(worker_);
  }

  template <class Sums>
  __device__ void end(Sums& sums) {
    Engine::await_all(sums);
    release();
  }

  __device__ void skip() {
    begin_turn();
    Arch::end_turn(worker_);
    release();
  }

 private:
  __device__ void open_stage() {
    const plan::ConvPlan& plan = work_.plan;
    const unsigned offset = ring_.slot() * (static_cast<unsigned>(plan.slot_bytes) /
                                            plan::chunk_bytes * Engine::row_step);
    input_ = first_input_ + offset;
    weights_ = plan.resident ? weights_ : first_weights_ + offset;
    hop_ = steps_left_ > 0 ? work_.hop_rows : work_.first_hop_rows;
    if (steps_left_ <= 0) steps_left_ = plan.steps;
    stage_steps_left_ = steps_left_ < plan.steps_per_stage ? steps_left_ : plan.steps_per_stage;
    steps_left_ -= plan.steps_per_stage;
  }

  /// Returns its number of steps.
  __device__ int begin_turn() {
    const int most = work_.plan.steps_per_turn;
    const int steps = Arch::is_hopper && most < stage_steps_left_ ? most : stage_steps_left_;
    stage_steps_left_ -= steps;
    ring_.await_full();
    Arch::await_turn(worker_);
    return steps;
  }

  /// Moves on to the next stage, unless this one has steps left.
  __device__ void release() {
    if (Arch::is_hopper && stage_steps_left_ != 0) return;
    ring_.mark_empty();
    ring_.advance();
    open_stage();
  }

  const ConvWork& work_;
  Ring ring_;
  int worker_;
  unsigned first_input_;
  unsigned first_weights_;
  unsigned input_ = 0;
  unsigned weights_ = 0;
  int hop_ = 0;
  int steps_left_ = 0;  // Of these input channels, in later stages.
  int stage_steps_left_ = 0;
};

}  // namespace atrous::cuda
