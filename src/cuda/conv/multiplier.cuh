// A convolution worker's way through the ring: it takes turns at multiplying each stage's steps.
#pragma once

#include "cuda/conv/shared_memory.cuh"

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
    first_input_ = Engine::input_operand(
        slot_plane(ring, plan, 0).from_row(worker.column * plan.worker_length), plan.plane_bytes);
    first_weights_ =
        Engine::weights_operand(stage_weights(ring, plan, 0).from_chunk(worker.row * Engine::rows),
                                plan.weight_plane_chunks * plan::chunk_bytes);
    open_stage();
  }

  __device__ void begin_tile() {
    if (work_.plan.resident) weights_ = first_weights_;
  }

  /// Starts a turn for `length` positions. Its matrix instructions may still be running on return.
  template <bool Folded, class Sums>
  __device__ void start(Sums& sums, int length) {
    constexpr int narrow_columns = Folded ? 0 : Engine::narrow_columns;
    const int most = work_.plan.steps_per_turn;
    const int steps = Arch::is_hopper && most < stage_steps_left_ ? most : stage_steps_left_;
    stage_steps_left_ -= steps;
    ring_.await_full();
    Arch::await_turn(worker_);
    // Testing for the last step costs more than it gains, unless steps are long and few.
    constexpr bool yields_early = narrow_columns > 0;
    if (length > narrow_columns) [[likely]] {
      multiply<false, yields_early>(sums, steps);
    } else if (narrow_columns > 0 && length > 0) {
      multiply<true, yields_early>(sums, steps);
    }
    Arch::end_turn_if(!yields_early || length == 0, worker_);
  }

  /// Moves on to the next stage, unless this one has steps left.
  template <class Sums>
  __device__ void end(Sums& sums) {
    Engine::await_all(sums);
    if (Arch::is_hopper && stage_steps_left_ != 0) return;
    ring_.mark_empty();
    ring_.advance();
    open_stage();
  }

 private:
  /// If it `YieldsEarly`, the other worker wakes while the last step is issued.
  template <bool Narrow, bool YieldsEarly, class Sums>
  __device__ void multiply(Sums& sums, int steps) {
#pragma unroll 1
    do {
      if constexpr (YieldsEarly) Arch::end_turn_if(steps == 1, worker_);
      Engine::template multiply<Narrow>(sums, weights_, input_);
      weights_ += 2 * work_.plan.weight_plane_chunks * Engine::row_step;
      input_ += hop_ * Engine::row_step;
      hop_ = work_.hop_rows;
    } while (--steps != 0);
  }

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
