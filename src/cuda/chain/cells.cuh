// Which cells each step of a tile takes. A block works that out once, while its input is on the
// way.
#pragma once

#include "cuda/chain/shared.cuh"

namespace atrous::cuda::chains {

struct GroupCounts {
  int inputs;
  int results;
};

/// A thread's share of a step's cells, in two words.
class ThreadCells {
 public:
  /// Lists all threads' shares of all steps. The block must synchronise before it reads them.
  template <int Fold>
  __device__ static void list(const Job& job, Tile tile, Shared& shared) {
    static_assert(max_steps * cell_lanes <= threads && thread_values / 2 <= group_bits);
    const auto step = static_cast<int>(threadIdx.x / cell_lanes);
    const auto lane = static_cast<int>(threadIdx.x % cell_lanes);
    const auto cells = StepCells::of(job.details[min(step, job.step_count - 1)], tile, Fold);
    const int first_cell = Share<Fold>::first_cell_of(lane % 4, lane / 4);
    const auto bit_at = [&](int cell) {
      const unsigned column = max(cell - first_cell + Fold - 1, 0) / unsigned{Fold};
      return std::uint64_t{1} << (column / 8 * 2 + min(column % 8, 2U));
    };
    const std::uint64_t inputs = bit_at(cells.inputs.end) - bit_at(cells.inputs.first);
    const std::uint64_t counts = cells.input_groups | cells.result_groups << 8;
    if (step < max_steps) shared.cells[step][lane] = inputs | counts << group_bits;
  }

  template <int Fold>
  __device__ ThreadCells(int step, const Share<Fold>& share, const Shared& shared)
      : bits_(shared.cells[step][share.parity * 4 + lane_index() % 4]) {}

  [[nodiscard]] __device__ bool is_input(int value) const {
    const int bit = value / 4 * 2 + value % 2;
    return (static_cast<unsigned>(bits_ >> bit / 32 * 32) & 1U << bit % 32) != 0;
  }
  /// The shuffle tells the compiler that the counts are the same across the warp.
  [[nodiscard]] __device__ GroupCounts groups() const {
    const auto counts = __shfl_sync(all_lanes, static_cast<int>(bits_ >> group_bits), 0);
    return {counts & 255, counts >> 8};
  }

 private:
  static constexpr int group_bits = 48;

  std::uint64_t bits_;
};

}  // namespace atrous::cuda::chains
