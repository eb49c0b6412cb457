// How the GPU's kernel for small layers divides one, and when that kernel is the faster.
//
// A thread takes one input channel of a patch of 4 outputs by 8 positions. A block holds as many
// neighbouring patches as its threads allow, and adds up over the channels at the end.
#pragma once

#include <algorithm>
#include <bit>
#include <optional>

#include "atrous/views.hpp"
#include "plan/arithmetic.hpp"

namespace atrous::plan {

struct SmallLayerPlan {
  static constexpr int threads = 256;
  static constexpr int patch_outputs = 4;
  static constexpr int patch_positions = 8;
  /// Two blocks fit a multiprocessor of an H100, so that the next layer starts beside this one.
  static constexpr int most_shared_bytes = 111 * 1024;
  /// Beyond these multiply-adds, the layer kernel's tensor cores repay its second launch.
  static constexpr double most_products = 48e6;

  int lane_bits = 0;
  int taps = 0;
  int tap_spacing = 0;  ///< In staged columns. Positions that no tap reads are left out.

  /// The input channels that are staged at once: 32 or more.
  [[nodiscard]] constexpr int lanes() const { return 1 << lane_bits; }
  [[nodiscard]] constexpr int positions() const { return (threads >> lane_bits) * patch_positions; }
  [[nodiscard]] constexpr int columns() const { return positions() + (taps - 1) * tap_spacing; }
  /// Odd, so that the lanes of a warp read different banks.
  [[nodiscard]] constexpr int row_floats() const { return columns() | 1; }
  [[nodiscard]] constexpr int filter_size() const { return lanes() * taps; }
  /// The norms, the filters and the rows. The warps' sums take the norms' place.
  [[nodiscard]] constexpr int shared_bytes(DataType type) const {
    return threads * int{sizeof(ChannelNorm)} + patch_outputs * filter_size() * size_of(type) +
           lanes() * row_floats() * int{sizeof(float)};
  }
};

constexpr std::optional<SmallLayerPlan> plan_small_layer(const Problem& problem, int shared_bytes) {
  using Plan = SmallLayerPlan;
  const auto real = [](std::int64_t value) { return static_cast<double>(value); };
  constexpr std::int64_t far = 1 << 24;
  if (problem.kernel_size > 256 || problem.length + problem.pad_left + problem.pad_right > far) {
    return std::nullopt;
  }
  const auto widest =
      static_cast<unsigned>(std::clamp<std::int64_t>(problem.in_channels, 32, Plan::threads));
  Plan plan{.lane_bits = static_cast<int>(std::bit_width(widest - 1)),
            .taps = static_cast<int>(problem.kernel_size)};
  for (; plan.lanes() >= 32; --plan.lane_bits) {
    plan.tap_spacing = static_cast<int>(std::min<std::int64_t>(problem.dilation, plan.positions()));
    if (plan.shared_bytes(problem.type) > std::min(shared_bytes, Plan::most_shared_bytes)) continue;
    // Staging and adding up cost about as much as 8 taps.
    const double products =
        real(problem.batch) * real(round_up(problem.in_channels, plan.lanes())) *
        real(round_up(problem.out_channels, Plan::patch_outputs)) *
        real(round_up(problem.output_length(), plan.positions())) * real(problem.kernel_size + 8);
    return products <= Plan::most_products ? std::optional(plan) : std::nullopt;
  }
  return std::nullopt;
}

}  // namespace atrous::plan
