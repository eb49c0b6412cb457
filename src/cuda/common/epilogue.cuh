// A warp's way out: accumulators go through a small buffer, a piece of 8 channels at a time, each
// row shifted to the alignment it has in the output. Eight lanes then finish a row in whole chunks,
// and its ragged ends one element to a lane.
//
// A Finisher says what finishing is. It has an `output`, `side_count` optional `sides` shaped like
// it, `bias_of` a channel, and a per-lane `Row` whose `finish` maps chunks.
#pragma once

#include <algorithm>

#include "cuda/common/output_rows.cuh"

namespace atrous::cuda {

__device__ inline void store_pair(SharedAddress to, float2 pair) {
  ptx::store_shared_pair(to, pair.x, pair.y);
}
__device__ inline void store_pair(SharedAddress to, std::uint32_t pair) {
  ptx::store_shared<4>(to, pair);
}

__device__ inline void store_pair_apart(SharedAddress to, float2 pair) {
  ptx::store_shared<4>(to, __float_as_uint(pair.x));
  ptx::store_shared<4>(to + 4, __float_as_uint(pair.y));
}
__device__ inline void store_pair_apart(SharedAddress to, std::uint32_t pair) {
  ptx::store_shared<2>(to, pair);
  ptx::store_shared<2>(to + 2, pair >> 16);
}

/// `Groups` of 8 rows hold results. `Registers` is what they and the sides' early loads may take.
template <class T, int Groups, int Columns, int Registers, Route Way, class Finisher>
class Epilogue {
  using Row = typename Finisher::Row;
  using Pair = std::conditional_t<sizeof(T) == 4, float2, std::uint32_t>;
  static constexpr int side_count = Finisher::side_count;
  static constexpr int piece_bytes = plan::piece_bytes(element_bytes<T>, Columns);
  static constexpr int piece_length = piece_bytes / element_bytes<T>;
  static constexpr int pitch = plan::piece_pitch(element_bytes<T>, Columns);
  static constexpr int lane_chunks = piece_bytes / plan::chunk_bytes / 8;

  static constexpr int row_pieces = Columns / piece_length;
  static constexpr int pieces = Groups * row_pieces;

 public:
  /// Starts the first loads, so build it as early as the registers allow.
  __device__ Epilogue(const Finisher& finisher, const Alignment& alignment, const Patch& patch,
                      SharedAddress buffer)
      : finisher_(finisher),
        alignment_(alignment),
        patch_(patch),
        buffer_(buffer),
        lane_(ptx::opaque(lane_index())) {
    const auto corner = [&](const auto& signal) {
      return reinterpret_cast<std::uintptr_t>(row_of<T>(signal, patch.sample, patch.first_channel) +
                                              patch.position);
    };
    output_corner_ = corner(finisher.output);
#pragma unroll
    for (int s = 0; s < side_count; ++s) side_corners_[s] = corner(finisher.sides[s]);
    load_sides<0, first_loads()>();
  }

  /// Rounding all results first frees half the registers of a 16-bit type.
  template <class Sums>
  __device__ void finish(const Sums& sums) {
#pragma unroll
    for (int i = 0; i < Groups * Columns / 8; ++i) {
      const int group = i % Groups;
      const int block = i / Groups;
      const float* pair = sums[group / 2] + 4 * block + group % 2 * 2;
      if constexpr (sizeof(T) == 4) {
        pairs_[group][block] = {pair[0], pair[1]};
      } else {
        pairs_[group][block] = ptx::opaque(static_cast<int>(ptx::pack<T>(pair[0], pair[1])));
      }
    }
    load_sides<first_loads(), loads_after(0, 0)>();
    finish_from<0>();
  }

 private:
  __device__ static constexpr int first_row(int piece) { return piece % Groups * 8; }
  __device__ static constexpr int column(int piece) { return piece / Groups * piece_length; }

  /// From a lane's first chunk of a row to its `chunk`-th.
  __device__ static constexpr std::int64_t ahead(std::int64_t chunk) {
    return chunk * plan::line_bytes;
  }

  /// A load is one side of half a piece. Loads run as far ahead as the registers allow. They need
  /// four in a row, which fp32 results leave only when both rows of a fragment have gone.
  __device__ static constexpr int loads_after(int spilled, int finished_halves) {
    const int fragments = ceil_div(Groups, 2);
    const int in_use = sizeof(T) == 2 && spilled > 0 ? (pieces - spilled) * piece_length / 8
                                                     : fragments * (Columns - column(spilled)) / 2;
    const int early =
        std::clamp((Registers - in_use) / (4 * lane_chunks + 2), spilled == 0 ? 1 : side_count, 6);
    return std::min(finished_halves * side_count + early, 2 * pieces * side_count);
  }

  /// Unfolding comes between these and the rest, and needs registers of its own.
  __device__ static constexpr int first_loads() {
    return Groups == 1 && Columns == 256 ? 1 : loads_after(0, 0);
  }

  template <int Piece>
  __device__ void finish_from() {
    spill<Piece>();
    load_sides<loads_after(Piece, 2 * Piece), loads_after(Piece + 1, 2 * Piece)>();
    finish_half<Piece, 0>();
    load_sides<loads_after(Piece + 1, 2 * Piece), loads_after(Piece + 1, 2 * Piece + 1)>();
    finish_half<Piece, 1>();
    load_sides<loads_after(Piece + 1, 2 * Piece + 1), loads_after(Piece + 1, 2 * Piece + 2)>();
    if constexpr (Piece + 1 < pieces) finish_from<Piece + 1>();
  }

  __device__ bool is_ragged() const {
    return Way == Route::general ? alignment_.is_ragged : Way == Route::ragged;
  }
  __device__ bool sides_match() const { return Way != Route::general || alignment_.sides_match; }

  __device__ int shift_of(int row) const {
    if (Way == Route::aligned) return 0;
    const auto stride = static_cast<unsigned>(finisher_.output.channel_stride);
    return (static_cast<unsigned>(output_corner_) / element_bytes<T> + row * stride) %
           chunk_elements<T>;
  }

  struct Place {
    int row;
    int column;
    RowShare<T> share;

    __device__ std::uintptr_t start(std::uintptr_t corner, std::int64_t channel_stride) const {
      return corner + (static_cast<unsigned>(row) * channel_stride + column) * element_bytes<T>;
    }
  };

  /// Worked out afresh for each use: kept, it would take registers from the accumulators.
  __device__ Place place_of(int piece, int half) const {
    const int lane = ptx::opaque(lane_);
    const int row = first_row(piece) + 4 * half + (lane >> 3);
    const int length = row < patch_.channels ? min(piece_length, patch_.length - column(piece)) : 0;
    return {row, column(piece), {shift_of(row), length, lane & 7}};
  }

  template <int First, int End>
  __device__ void load_sides() {
#pragma unroll
    for (int load = First; load < End; ++load) {
      const int s = load % side_count;
      const int half = load / side_count % 2;
      const int piece = load / 2 / side_count;
      const Place place = place_of(piece, half);
      const std::uintptr_t start = place.start(side_corners_[s], finisher_.sides[s].channel_stride);
      const std::uintptr_t from = ptx::opaque(start + place.share.first_chunk());
      const bool is_present = finisher_.sides[s].data != nullptr;
#pragma unroll
      for (int i = 0; i < lane_chunks; ++i) {
        chunks_[piece][half][i][s] = ptx::load_global_or_zero(
            is_present && sides_match() && place.share.has_chunk(i), from + ahead(i));
      }
      std::uint32_t (&edges)[2] = edges_[piece][half][s];
      edges[0] = edges[1] = 0;
      if (!is_present || !is_ragged()) continue;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (!place.share.has_edge(i)) continue;
        edges[i] = load_bits(pointer_to<const T>(start + place.share.edge(i)));
      }
    }
  }

  template <int Piece>
  __device__ void spill() const {
    const int lane = ptx::opaque(lane_);
    const SharedAddress to =
        buffer_ + (lane >> 2) * pitch + (shift_of(lane >> 2) + (lane & 3) * 2) * element_bytes<T>;
    const auto each_pair = [&](auto store) {
#pragma unroll
      for (int b = 0; b < piece_length / 8; ++b) {
        store(to + 8 * b * element_bytes<T>, pairs_[Piece % Groups][column(Piece) / 8 + b]);
      }
    };
    __syncwarp();
    // A branch on every route: without it, ptxas lifts later loads up here and spills.
    if (alignment_.pairs_align) {
      each_pair([](SharedAddress at, Pair pair) { store_pair(at, pair); });
    } else {
      each_pair([](SharedAddress at, Pair pair) { store_pair_apart(at, pair); });
    }
    __syncwarp();
  }

  template <int Piece, int Half>
  __device__ void finish_half() {
    const Place place = place_of(Piece, Half);
    const int channel = patch_.first_channel + min(place.row, patch_.channels - 1);
    const SharedAddress from =
        buffer_ + (place.row & 7) * pitch + shift_of(place.row) * element_bytes<T>;
    const std::uintptr_t to = place.start(output_corner_, finisher_.output.channel_stride);
    Row row(finisher_, channel);
    if (sides_match()) {
      finish_chunks(row, place.share, 0, from, to, chunks_[Piece][Half]);
    } else {
#pragma unroll 1
      for (int i = 0; i < lane_chunks; ++i) {
        Words sides[1][side_count];
        gather_sides(place, i, sides[0]);
        finish_chunks(row, place.share, i, from, to, sides);
      }
    }
    if (is_ragged()) finish_edges(row, place.share, from, to, edges_[Piece][Half]);
    row.end(finisher_, channel, patch_.stretch * row_pieces + Piece / Groups,
            place.row < patch_.channels);
  }

  template <int Count>
  __device__ void finish_chunks(Row& row, const RowShare<T>& share, int first, SharedAddress from,
                                std::uintptr_t to, const Words (&sides)[Count][side_count]) const {
    const int offset = share.first_chunk() + first * plan::line_bytes;
    Words values[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      values[i] = ptx::load_shared_or_zero(share.has_chunk(first + i),
                                           from + offset + i * plan::line_bytes);
    }
    row.template finish<Way != Route::general>(finisher_, values, sides);
    to = ptx::opaque(to + offset);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      ptx::store_global_if(finisher_.stores() && share.has_chunk(first + i), to + ahead(i),
                           values[i]);
    }
  }

  __device__ void gather_sides(const Place& place, int i, Words (&sides)[side_count]) const {
#pragma unroll
    for (int s = 0; s < side_count; ++s) {
      sides[s] = {};
      if (finisher_.sides[s].data == nullptr || !place.share.has_chunk(i)) continue;
      const std::uintptr_t start = place.start(side_corners_[s], finisher_.sides[s].channel_stride);
      sides[s] = gather_chunk(
          pointer_to<const T>(ptx::opaque(start + place.share.first_chunk() + ahead(i))));
    }
  }

  /// A row's two ends ride in the first two words of an otherwise zero chunk.
  __device__ void finish_edges(Row& row, const RowShare<T>& share, SharedAddress from,
                               std::uintptr_t to,
                               const std::uint32_t (&edges)[side_count][2]) const {
    Words values[1]{};
    Words sides[1][side_count]{};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (share.has_edge(i)) values[0].at[i] = ptx::load_shared<sizeof(T)>(from + share.edge(i));
#pragma unroll
      for (int s = 0; s < side_count; ++s) sides[0][s].at[i] = edges[s][i];
    }
    row.template finish<Way != Route::general>(finisher_, values, sides);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!finisher_.stores() || !share.has_edge(i)) continue;
      store_bits(pointer_to<T>(to + share.edge(i)), values[0].at[i]);
    }
  }

  const Finisher& finisher_;
  const Alignment& alignment_;
  Patch patch_;
  SharedAddress buffer_;
  int lane_;
  std::uintptr_t output_corner_;
  std::uintptr_t side_corners_[side_count];
  Pair pairs_[Groups][Columns / 8];
  Words chunks_[pieces][2][lane_chunks][side_count];
  std::uint32_t edges_[pieces][2][side_count][2];
};

}  // namespace atrous::cuda
