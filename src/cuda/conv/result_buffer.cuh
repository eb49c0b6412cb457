// A warp's shared memory for results that wait to be finished. See plan/layout.hpp.
#pragma once

#include "cuda/core/element.cuh"

namespace atrous::cuda {

/// `Groups` of 8 rows by `Columns` results. A piece is a group's part of up to 512 bytes of each
/// row, and a slice is half of its rows.
template <class T, int Groups, int Columns>
class ResultBuffer {
 public:
  static constexpr int piece_bytes = plan::piece_bytes(element_bytes<T>, Columns);
  static constexpr int row_pieces = Columns * element_bytes<T> / piece_bytes;
  static constexpr int pieces = Groups * row_pieces;
  static constexpr int slices = 2 * pieces;
  static constexpr int lines = piece_bytes / plan::line_bytes;
  static_assert(row_pieces * piece_bytes == Columns * element_bytes<T>);
  static_assert(lines * plan::line_bytes == piece_bytes, "eight lanes finish a line at a time");
  static_assert((pieces & (pieces - 1)) == 0 || (pieces == 3 && sizeof(T) == 2), "see row_of");

  /// It has room for all pieces, or for half of those of fp32.
  __device__ ResultBuffer(SharedAddress base, int held_pieces)
      : base_(base), held_pieces_(sizeof(T) == 4 ? held_pieces : pieces) {}

  __device__ bool holds_all() const { return held_pieces_ == pieces; }

  /// If `Repeats`, a piece's rows run on into the next piece.
  template <int First, int End, bool Repeats, class Sums>
  __device__ void store(const Sums& sums, unsigned lane) const {
    __syncwarp();
#pragma unroll
    for (int piece = First; piece < End; ++piece) {
      const int group = piece % Groups;
      const int column = piece / Groups * piece_bytes / element_bytes<T>;
      store_piece(sums[group / 2] + column / 2 + group % 2 * 2, row_of(2 * piece, 0), lane,
                  Repeats && piece / Groups + 1 < row_pieces);
    }
    __syncwarp();
  }

  __device__ SharedAddress row_of(unsigned slice, unsigned row) const {
    // Wraps round if it holds half, which a swapped tile's three pieces never do. Leaving this out
    // for all 16-bit results makes the widest kernels spill.
    if constexpr (pieces != 3) slice &= 2 * held_pieces_ - 1;
    return base_ + (slice * 4 + row) * pitch;
  }

  /// The stash follows the results. Each lane has `lines` chunks and a word of each slice.
  __device__ SharedAddress stashed_chunk(unsigned slice, unsigned lane, int i) const {
    return stash_of(slice) + (i * 32 + lane) * plan::chunk_bytes;
  }
  __device__ SharedAddress stashed_word(unsigned slice, unsigned lane) const {
    return stash_of(slice) + 4 * piece_bytes + lane * 4;
  }

 private:
  static constexpr int pitch = plan::piece_pitch(element_bytes<T>, Columns);

  __device__ SharedAddress stash_of(unsigned slice) const {
    return base_ + pieces * 8 * pitch + slice * plan::slice_stash_bytes(element_bytes<T>, Columns);
  }

  /// See core/sums.cuh for the order of `sums`.
  __device__ static void store_piece(const float* sums, SharedAddress piece, unsigned lane,
                                     bool runs_on) {
    constexpr int block_bytes = 8 * element_bytes<T>;
    const SharedAddress to = piece + lane / 4 * pitch + lane % 4 * block_bytes / 4;
#pragma unroll
    for (int block = 0; block < piece_bytes / block_bytes; block += 4, sums += 16) {
      if constexpr (sizeof(T) == 4) {
#pragma unroll
        for (int b = 0; b < 4; ++b) {
          const int first = 4 * b;
          ptx::store_shared_pair(to + (block + b) * block_bytes, sums[first], sums[first + 1]);
        }
      } else {
        const Words pairs = make_chunk<T>([&](int i) { return sums[i / 2 * 4 + i % 2]; });
        if constexpr (ptx::has_store_matrices) {
          ptx::store_matrices<false>(piece + lane % 8 * pitch + (block + lane / 8) * block_bytes,
                                     pairs);
        } else {
#pragma unroll
          for (int b = 0; b < 4; ++b)
            ptx::store_shared<4>(to + (block + b) * block_bytes, pairs.at[b]);
        }
      }
    }
    if (runs_on) ptx::store_shared_pair(to + piece_bytes, sums[0], sums[1]);
  }

  SharedAddress base_;
  int held_pieces_;
};

}  // namespace atrous::cuda
