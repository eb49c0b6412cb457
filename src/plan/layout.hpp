// How operands lie in shared memory. Everything is made of 16-byte chunks.
//
// A plane holds one chunk of channels (8 or 4) for a window of positions, a position to a row, so
// that a tap is an address offset. A band holds 8 channels with positions along the chunks. Both
// arrive as raw chunks of the tensor's own layout and are rearranged in place.
#pragma once

#include <cstdint>

#include "plan/arithmetic.hpp"

namespace atrous::plan {

inline constexpr int chunk_bytes = 16;
inline constexpr int depth_bytes = 32;  // What one matrix instruction reduces over: two planes.
constexpr int depth_channels(int operand_bytes) { return depth_bytes / operand_bytes; }
inline constexpr int consumer_warps = 8;
inline constexpr int producer_warps = 8;
inline constexpr int max_slots = 7;
inline constexpr int barrier_bytes = 128;  // Two barriers for each slot, and one more.

/// Raw data keeps the cache lines that it has in global memory: a copy that splits a line costs a
/// request and a shared-memory write for each part. A group is one line from each channel.
inline constexpr int line_chunks = 8;
inline constexpr int line_bytes = line_chunks * chunk_bytes;

static_assert(line_chunks == 8 && line_bytes == 128, "the shifts below assume it");

constexpr int raw_bytes(int channels, int element_bytes, int elements) {
  return ceil_div((elements - 1) * element_bytes + line_bytes, line_bytes) * channels * line_bytes;
}

/// Eight channels permute their lines, so that the same chunk of each covers all banks. Only an
/// exclusive or is free for the copy. Channels whose rows start at different places in a line are
/// spread already, and need fewer of its bits.
constexpr int swizzle_shift(std::int64_t pitch_bytes) {
  const auto chunks = (pitch_bytes + chunk_bytes / 2) / chunk_bytes;
  return chunks % 2 != 0 ? 3 : chunks % 4 != 0 ? 2 : chunks % 8 != 0 ? 1 : 0;
}

/// Where a channel's raw chunk lands, counted from the start of its first line.
constexpr int raw_offset(int channels, int swizzle_shift, int channel, int chunk) {
  const int swizzle = channels == 8 ? channel >> swizzle_shift : 0;
  return ((chunk >> 3) * channels + channel) * line_bytes + ((chunk & 7) ^ swizzle) * chunk_bytes;
}

/// A plane's channels: `first`, `first + step` and so on, but going `back` after each pair.
struct Channels {
  int first;
  int step = 1;
  int back = 0;

  [[nodiscard]] constexpr bool are_paired() const { return back != 0; }
  [[nodiscard]] constexpr int at(int index) const {
    return first + (index & 1) * step + (index >> 1) * (2 * step - back);
  }
};

/// Which channels each plane holds. A plane of 16-bit elements transposes fastest if its rows are
/// equally aligned, so blocks of 2, 4 or 8 planes deal out their channels in turn.
class PlaneOrder {
 public:
  constexpr PlaneOrder() = default;
  constexpr PlaneOrder(int operand_bytes, int channels, std::int64_t pitch_bytes) {
    while (operand_bytes == 2 && pitch_bytes * step() % chunk_bytes != 0) ++step_bits_;
    paired_end_ = dealt_channels_ = channels & -(8 * step());
  }

  /// Where blocks have 8 planes, any further two can at least hold equally aligned pairs.
  constexpr void pair_the_rest(int channels) {
    if (step() == 8) paired_end_ = channels & -16;
  }

  bool operator==(const PlaneOrder&) const = default;

  [[nodiscard]] constexpr int step() const { return 1 << step_bits_; }
  template <bool MayHavePairs = true>
  [[nodiscard]] constexpr Channels channels_of(int plane, int operand_bytes) const {
    if (operand_bytes == 4) return {4 * plane};
    const int place = 8 * plane;
    if (place >= paired_end_) return {place};
    // Channels 0, 8, 1, 9 and so on.
    if (MayHavePairs && place >= dealt_channels_) return {place - (plane & 1) * 4, 8, 15};
    return {place - 7 * (plane & (step() - 1)), step()};
  }

  /// Places count through the planes.
  [[nodiscard]] constexpr int channel_at(int place) const {
    if (place >= paired_end_) return place;
    return place < dealt_channels_ ? swap_bits(place, 3, step_bits_) : swap_bits(place, 1, 3);
  }
  [[nodiscard]] constexpr int place_of(int channel) const {
    if (channel >= paired_end_) return channel;
    return channel < dealt_channels_ ? swap_bits(channel, step_bits_, 3) : swap_bits(channel, 3, 1);
  }

 private:
  /// Swaps an index's lowest `low` bits with the next `high`.
  static constexpr int swap_bits(int index, int low, int high) {
    const int within = index & ((1 << (low + high)) - 1);
    return index - within + ((within & ((1 << low) - 1)) << high) + (within >> low);
  }

  int step_bits_ = 0;
  int dealt_channels_ = 0;
  int paired_end_ = 0;
};

/// A plane's rows are rearranged a block at a time.
inline constexpr int block_rows = 32;
inline constexpr int block_bytes = block_rows * chunk_bytes;

/// A plane slides this many rows at a time.
inline constexpr int slide_rows = 4 * block_rows;

/// A misaligned channel starts up to 7 positions early, in rows that precede the plane.
inline constexpr int plane_lead_bytes = 8 * chunk_bytes;

constexpr int plane_bytes(int element_bytes, int operand_bytes, int rows) {
  return plane_lead_bytes + raw_bytes(chunk_bytes / operand_bytes, element_bytes, rows);
}

inline constexpr int band_channels = 8;

constexpr int band_offset(int channel, int chunk) {
  return (chunk * band_channels + channel) * chunk_bytes;
}

/// Results wait in pieces of 8 rows, this many bytes of a row to a piece.
constexpr int piece_bytes(int element_bytes, int columns) {
  return columns * element_bytes / ceil_div(columns * element_bytes, 512);
}

/// The excess spreads the rows over the banks, and can repeat the next piece's first results.
constexpr int piece_pitch(int element_bytes, int columns) {
  return piece_bytes(element_bytes, columns) + 8 * element_bytes;
}

/// With this many more results, a row's last chunk can be completed at any alignment.
constexpr int overlap_columns(int element_bytes) { return element_bytes == 2 ? 7 : 3; }

/// A stashed slice is 4 rows of a piece, and for their ragged ends a word to a lane.
constexpr int slice_stash_bytes(int element_bytes, int columns) {
  return 4 * piece_bytes(element_bytes, columns) + 32 * 4;
}

/// Folding costs as many columns as the dilation, and code for each 8 of them.
inline constexpr int max_folded_dilation = 32;

}  // namespace atrous::plan
