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
inline constexpr int consumer_warps = 8;
inline constexpr int producer_warps = 8;
inline constexpr int max_slots = 8;
inline constexpr int barrier_bytes = 2 * max_slots * 8;

/// Raw data keeps the cache lines that it has in global memory: a copy that splits a line costs a
/// request and a shared-memory write for each part. A group is one line from each channel.
inline constexpr int line_chunks = 8;
inline constexpr int line_bytes = line_chunks * chunk_bytes;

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

/// A plane's rows are rearranged a block at a time.
inline constexpr int block_rows = 32;
inline constexpr int block_bytes = block_rows * chunk_bytes;

/// A misaligned channel starts up to 7 positions early, in rows that precede the plane.
inline constexpr int plane_lead_bytes = 8 * chunk_bytes;

constexpr int plane_bytes(int element_bytes, int rows) {
  return plane_lead_bytes + raw_bytes(chunk_bytes / element_bytes, element_bytes, rows);
}

inline constexpr int band_channels = 8;

constexpr int band_offset(int channel, int chunk) {
  return (chunk * band_channels + channel) * chunk_bytes;
}

/// Results leave through a buffer of 8 rows for each warp, this many bytes of a row at a time.
constexpr int piece_bytes(int element_bytes, int columns) {
  return columns * element_bytes < 512 ? columns * element_bytes : 512;
}

/// The excess holds a misaligned row's shift, and spreads the rows over the banks.
constexpr int piece_pitch(int element_bytes, int columns) {
  return piece_bytes(element_bytes, columns) + 8 * element_bytes;
}

/// Folding costs as many columns as the dilation, and code for each 8 of them.
inline constexpr int max_folded_dilation = 32;

}  // namespace atrous::plan
