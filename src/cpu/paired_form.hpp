#pragma once

#include <array>
#include <functional>

#include "atrous/context.hpp"
#include "cpu/filters.hpp"
#include "cpu/staging.hpp"

namespace atrous::cpu {

/// The convolution with three multiplications for every four. For neighbouring taps v and w, and
/// inputs a, b and c that lie one dilation apart, two outputs share a product:
///
///     v a + w b = v (a - b) + (v + w) b
///     v b + w c = w (c - b) + (v + w) b
///
/// Summed over channels and pairs of taps, each of the three products is a convolution with half
/// the taps and half the positions. An odd kernel's last tap is multiplied directly, so no output
/// sees an input that its taps do not reach.
class PairedForm {
 public:
  using Finish = std::function<void(int64_t channel, const float* sums)>;

  static bool is_faster(const ConvInput& input, const ConvShape& shape);
  /// Tiles that hold whole pairs of outputs.
  static Tiling choose_tiles(const Microkernels& micro, const ConvInput& input,
                             const ConvShape& shape, int64_t blocks);

  PairedForm(const Microkernels& micro, const ConvInput& input, const ConvShape& shape,
             Tile largest);

  [[nodiscard]] int64_t packed_count() const;
  void pack_weights(Array weight, float* packed, const Context& context) const;

  /// Each output gets its partner's rounding errors too, and an infinity would become NaN. So this
  /// is false unless each position that the tile reads has much the same finite magnitude: the sum
  /// of its channels' absolute values, each times that of the channel's weights.
  [[nodiscard]] bool is_accurate(Tile tile, const float* packed) const;
  /// Gives `finish` the sums of each channel of `block`. `prefetcher_of` serves a chunk of inputs.
  void sum(Tile tile, Range block, const float* packed,
           const std::function<Prefetcher(Range channels)>& prefetcher_of,
           const Finish& finish) const;

 private:
  enum Product : std::uint8_t { first_only, shared, second_only };
  static constexpr std::array products{first_only, shared, second_only};
  struct Chunk;

  [[nodiscard]] Range slots_of(Product product) const;
  [[nodiscard]] int64_t packed_offset(Range channels, int64_t out_channel) const;
  [[nodiscard]] int64_t pairs_in(Tile tile) const;
  [[nodiscard]] Range window_of(Tile tile) const;
  void pack_chunk(Array weight, Range channels, float* packed) const;
  void list_offsets(int64_t channels, std::int32_t* offsets) const;
  void multiply(int64_t pairs, Range block, const Chunk& chunk, float* sums,
                Prefetcher prefetcher) const;

  const Microkernels& micro_;
  ConvInput input_;
  ConvShape shape_;
  int64_t slots_;  // The taps of the three products together.
  int64_t sums_stride_;
  int64_t plane_stride_;
  int64_t channel_stride_;
  Partition chunks_;
};

}  // namespace atrous::cpu
