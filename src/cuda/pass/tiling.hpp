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
inline constexpr int narrow_quads = 4;
/// Finding a bunch takes hundreds of instructions, which fewer 16-bit values do not pay for. These
/// leave no registers for an operand.
inline constexpr int wide_quads = 8;
inline constexpr int max_threads = 128;
/// For 96 registers a thread.
inline constexpr int resident_blocks = 5;
/// Bounds a tile's table of terms.
inline constexpr int max_tile_rows = 64;

/// Rows, blocks and distances within a tile are ints, with room for a sum of two.
inline int to_int(int64_t value) {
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

/// Long teams start their quads on whole sectors.
template <int Quads>
int lanes_for(int64_t positions, int most) {
  const int64_t lanes = ceil_div(positions, quad * Quads);
  return static_cast<int>(std::min<int64_t>(lanes > 16 ? round_up(lanes, 4) : lanes, most));
}

template <int Quads>
RowCut cut_for_lanes(int64_t positions, int lanes) {
  const int width = quad * Quads * lanes;
  return {ceil_div(positions, width), width, lanes};
}

/// Into as few and as even segments as teams of `most` lanes allow.
template <int Quads>
RowCut cut_row(int64_t positions, int most) {
  if (most > 4) most &= -4;
  const int64_t segments = cut_for_lanes<Quads>(positions, most).segments;
  return cut_for_lanes<Quads>(positions, lanes_for<Quads>(ceil_div(positions, segments), most));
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

  /// Of the lane's first quad, unless lanes go in runs.
  [[nodiscard]] constexpr int offset() const { return quad * lane; }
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
        set_rows(to_int(sets.rows)),
        set_stride(to_int(sets.set_stride)),
        row_stride(to_int(sets.row_stride)),
        phases(tile_phases),
        lanes(cut.lanes),
        channels(to_int(channels)),
        phase_groups(to_int(ceil_div(all_phases, tile_phases))),
        segments(to_int(cut.segments)),
        row_groups(ceil_div(set_rows, rows)),
        blocks(to_int(sets.count * row_groups.value() * cut.segments * phase_groups.value())) {
    to_int(sets.count * sets.rows);
  }

  [[nodiscard]] constexpr Share share(unsigned block, unsigned thread) const {
    const auto [tile, phase_group] = phase_groups.divide(static_cast<int>(block));
    const auto [band, row_group] = row_groups.divide(tile);
    const auto [set, segment] = segments.divide(band);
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

/// Where a lane's quads lie in its team's segment, for the kernels that are short of instructions.
/// Each eight lanes with wide bunches take a run of their own, which makes distances constants.
template <int Quads>
struct Runs {
  static constexpr bool is_wide = Quads == wide_quads;
  static constexpr int lanes = is_wide ? 8 : 1;
  static constexpr int length = lanes * quad * Quads;

  static constexpr int offset(int lane) {
    return is_wide ? lane / lanes * length + lane % lanes * quad : lane * quad;
  }
  static constexpr int quad_step(const Tiling& tiling) {
    return is_wide ? lanes * quad : tiling.quad_step();
  }
  static int lanes_for(int64_t positions) {
    return round_up(passes::lanes_for<Quads>(positions, max_threads), lanes);
  }
  static RowCut cut(int64_t positions) {
    return cut_for_lanes<Quads>(positions, lanes_for(cut_row<Quads>(positions, max_threads).width));
  }
};

/// Whether rows fill enough of their runs.
inline bool suits_runs(int64_t length) { return length > Runs<wide_quads>::length / 2; }

/// Phases go in even groups, which leave each team at least eight lanes.
inline int phases_in_tile(int64_t phases) {
  constexpr int most = 16;
  return static_cast<int>(ceil_div(phases, ceil_div(phases, most)));
}

}  // namespace atrous::cuda::passes
