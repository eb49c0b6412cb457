// The gates of a step's activations, between a thread's values and memory. A thread holds 2
// channels of many cells, and memory has 16 channels of a cell together, so the warp transposes.
#pragma once

#include "cuda/chain/terms.cuh"
#include "cuda/ptx/pinned.cuh"

namespace atrous::cuda::chains {

inline constexpr int sections = groups / section_groups;
static_assert(section_values == 32 && gate_channels == 16);

/// As they lie in memory: two neighbouring columns of each section, for each lane.
struct LoadedGates {
  std::uint32_t halves[sections][2]{};
};

template <int Fold>
class GateKeeper {
 public:
  __device__ GateKeeper(const Job& job, const Gates& gates, Tile tile, const Share<Fold>& share)
      : job_(job), gates_(gates), tile_(tile), share_(share) {}

  /// Of the activation of `before(values)`.
  __device__ __forceinline__ void record(const Values& values, int group_count, Affine before,
                                         Cells cells) const {
    // A ReLU is shut where -x exceeds the float just below zero, so a NaN leaves it open.
    const bool is_relu = gates_.slope == 0;
    const Affine tested = before.times(is_relu ? -1 : 1);
    const float threshold = is_relu ? -0x1p-149F : 0;
    std::uint32_t words[sections]{};
    for_each_value(group_count, [&](int i) {
      if (tested.of(values, i) > threshold) words[i / 32] |= bit_of(i);
    });
#pragma unroll
    for (std::uint32_t& word : words) word = transposed(is_relu ? ~word : word);
    for_each_half(cells, [&](bool is_inside, std::uintptr_t to, int word, int half) {
      ptx::store_half_if(is_inside, to, words[word] >> 16 * half);
    });
  }

  /// Nothing waits for the loads until `pass`.
  [[nodiscard]] __device__ __forceinline__ LoadedGates load() const {
    LoadedGates loaded;
    for_each_half(gates_.stored.cells_in(tile_),
                  [&](bool is_inside, std::uintptr_t from, int word, int half) {
                    ptx::load_bits_if<2>(is_inside, from, loaded.halves[word][half]);
                  });
    return loaded;
  }

  /// Takes gradients back through the activation.
  __device__ __forceinline__ void pass(Values& values, int group_count,
                                       const LoadedGates& loaded) const {
    std::uint32_t words[sections];
#pragma unroll
    for (int i = 0; i < sections; ++i) {
      words[i] = transposed(loaded.halves[i][0] | loaded.halves[i][1] << 16);
    }
    with_activation(Activation::leaky_relu(gates_.slope), [&](auto function) {
      for_each_value(group_count, [&](int i) {
        if ((words[i / 32] & bit_of(i)) == 0) values[i] = function.gradient(0.F, values[i]);
      });
    });
  }

 private:
  static constexpr std::uint32_t bit_of(int value) {
    return 1U << (value % 2 * 16 + half_of(value) * 8 + value % 32 / 4);
  }

  /// Swaps the place in a byte with the lane's row.
  __device__ static std::uint32_t transposed(std::uint32_t word) {
#pragma unroll
    for (int step = 1; step < 8; step *= 2) {
      const std::uint32_t low_bits = ~0U / ((1U << step) + 1);
      const bool is_high = (lane_index() & 4 * step) != 0;
      const std::uint32_t other = __shfl_xor_sync(all_lanes, word, 4 * step);
      const std::uint32_t kept = is_high ? ~low_bits : low_bits;
      word = (word & kept) | (__funnelshift_r(other, other, is_high ? step : -step) & ~kept);
    }
    return word;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_half(Cells cells, Visit visit) const {
    const int stride = job_.stride.value();
    const int cell = 2 * Fold * ptx::pinned(lane_index()) + share_.parity;
    const auto first = ptx::opaque(reinterpret_cast<std::uintptr_t>(
        job_.gate_words + gates_.word_of(tile_, stride, share_.first_channel, cell)));
    const Cells own{cells.first - cell,
                    share_.first_channel < gates_.channels ? cells.end - cell : 0};
    const unsigned cell_bytes = stride * sizeof(std::uint16_t);
#pragma unroll
    for (int i = 0; i < 2 * sections; ++i) {
      const int further = (i / 2 * section_groups * group_columns + i % 2) * Fold;
      visit(own.holds(further), first + std::uint64_t{cell_bytes} * further, i / 2, i % 2);
    }
  }

  const Job& job_;
  const Gates& gates_;
  Tile tile_;
  const Share<Fold>& share_;
};

}  // namespace atrous::cuda::chains
