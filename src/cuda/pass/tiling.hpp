// How a pass's rows and positions are dealt out to blocks and threads.
//
// A thread works on a bunch: some quads of four neighbouring positions, all in one row. A team of
// `lanes` threads takes a segment of a row, with neighbouring lanes on neighbouring quads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "atrous/context.hpp"
#include "plan/arithmetic.hpp"

namespace atrous::cuda::passes {

using std::int64_t;

inline constexpr int quad = 4;
inline constexpr int bunch_quads = 4;
inline constexpr int bunch_values = quad * bunch_quads;
inline constexpr int max_threads = 256;
/// Bounds a tile's table of terms.
inline constexpr int max_tile_rows = 64;

/// Rows, blocks and distances within a tile are ints, with room for a sum of two.
inline int narrow(int64_t value) {
  if (value > std::numeric_limits<int>::max() / 2) throw Error("the tensor is too large");
  return static_cast<int>(value);
}

/// Rows count through all samples' channels. A tile stays within one set of them.
struct RowSets {
  int64_t count = 1;
  int64_t rows = 0;  ///< Of each.
  int64_t set_stride = 0;
  int64_t row_stride = 1;
};

/// A row's cut into segments.
struct RowCut {
  int64_t segments;
  int width;
  int lanes;
};

/// Wide teams start their quads on whole sectors.
inline int lanes_for(int64_t positions, int most) {
  const int64_t lanes = ceil_div(positions, bunch_values);
  return static_cast<int>(std::min<int64_t>(lanes > 16 ? round_up(lanes, 4) : lanes, most));
}

/// Into as few and as even segments as teams of `most` lanes allow.
inline RowCut cut_row(int64_t positions, int most) {
  const int lanes = lanes_for(ceil_div(positions, ceil_div(positions, bunch_values * most)), most);
  return {ceil_div(positions, bunch_values * lanes), bunch_values * lanes, lanes};
}

/// Small tensors take small blocks, which reach more multiprocessors.
inline int threads_for(int64_t values) {
  constexpr int64_t blocks_to_fill_a_gpu = 256;
  int threads = max_threads;
  while (threads > 64 && values < blocks_to_fill_a_gpu * threads * bunch_values) threads /= 2;
  return threads;
}

struct Row {
  int sample;
  int channel;
};

/// What a thread works on.
struct Share {
  int set;
  int first_row;  ///< Of the tile, in its set.
  int rows;       ///< Of the tile.
  int team;       ///< Its first row in the tile. Spare threads have none there.
  int phase;
  int lane;
  int64_t first;  ///< The tile's first position.
};

/// A tile has `width` positions of some phases of some rows. Neighbouring threads take neighbouring
/// phases, so that their strided reads fall into the same lines.
struct Tiling {
  Tiling() = default;
  Tiling(const RowSets& sets, int64_t channels, RowCut cut, int most_teams, int rounds = 1,
         int64_t all_phases = 1, int tile_phases = 1)
      : teams(static_cast<int>(
            std::clamp<int64_t>(most_teams, 1, std::min<int64_t>(sets.rows, max_tile_rows)))),
        rows(teams * std::min(rounds, max_tile_rows / teams)),
        width(cut.width),
        threads(round_up(teams * cut.lanes * tile_phases, 32)),
        set_rows(narrow(sets.rows)),
        set_stride(narrow(sets.set_stride)),
        row_stride(narrow(sets.row_stride)),
        phases(tile_phases),
        lanes(cut.lanes),
        channels(narrow(channels)),
        phase_groups(narrow(ceil_div(all_phases, tile_phases))),
        segments(narrow(cut.segments)),
        row_groups(ceil_div(set_rows, rows)),
        blocks(narrow(sets.count * row_groups.value() * cut.segments * phase_groups.value())) {
    narrow(sets.count * sets.rows);
  }

  [[nodiscard]] constexpr Share share(unsigned block, unsigned thread) const {
    const auto [tile, phase_group] = phase_groups.divide(static_cast<int>(block));
    const auto [band, segment] = segments.divide(tile);
    const auto [set, row_group] = row_groups.divide(band);
    const auto [worker, phase] = phases.divide(static_cast<int>(thread));
    const auto [team, lane] = lanes.divide(worker);
    const int first_row = row_group * rows;
    return {set,
            first_row,
            set_rows - first_row < rows ? set_rows - first_row : rows,
            team < teams ? team : rows,
            phase_group * phases.value() + phase,
            lane,
            int64_t{segment} * width};
  }

  [[nodiscard]] constexpr Row row(const Share& share, int index) const {
    const auto [sample, channel] =
        channels.divide(share.set * set_stride + (share.first_row + index) * row_stride);
    return {sample, channel};
  }

  /// From one of a thread's quads to the next.
  [[nodiscard]] constexpr int quad_step() const { return quad * lanes.value(); }

  int teams;
  int rows;
  int width;
  int threads;
  int set_rows;
  int set_stride;
  int row_stride;
  Divisor phases;
  Divisor lanes;
  Divisor channels;
  Divisor phase_groups;
  Divisor segments;
  Divisor row_groups;
  int blocks;
};

/// Phases that share a tile: as few and as even groups as leave each team a sector's worth of
/// lanes.
inline int phases_in_tile(int64_t phases) {
  constexpr int most = 16;
  return static_cast<int>(ceil_div(phases, ceil_div(phases, most)));
}

}  // namespace atrous::cuda::passes
