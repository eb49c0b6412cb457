// A warp's way out. Its results wait in a buffer, and leave a slice at a time while the next tile
// is multiplied: a multiprocessor stores too slowly to wait for. Eight lanes finish a row in whole
// chunks, and its ragged ends one element to a lane.
//
// A Finisher says what finishing is. It has an `output`, `side_count` optional `sides` shaped like
// it, `bias_of` a channel, and a per-lane `Row` whose `finish` maps chunks.
#pragma once

#include "cuda/common/conv_work.cuh"
#include "cuda/common/result_buffer.cuh"

namespace atrous::cuda {

/// `Plain` code is a third as long. It needs aligned rows, and a Finisher that `is_plain`.
template <class Arch, class T, int Groups, int Columns, bool Plain, class Finisher>
class Epilogue {
  using Buffer = ResultBuffer<T, Groups, Columns>;
  using Row = typename Finisher::Row;
  static constexpr int lines = Buffer::lines;
  static constexpr int side_count = Finisher::side_count;
  static constexpr int stashed_side = side_count - 1;

 public:
  __device__ Epilogue(const ConvParams<Finisher>& params, SharedAddress buffer)
      : finisher_(params.finisher),
        alignment_(params.alignment),
        work_(params.work),
        buffer_(buffer, params.work.plan.buffer_pieces),
        lane_(Arch::is_hopper ? ptx::opaque(lane_index()) : lane_index()) {}

  /// Names the patch that is about to be multiplied.
  __device__ void expect(const Patch& patch) { coming_ = patch; }

  /// Calls `start` and `end` for each stage of the coming patch. A round is a few stages, and one
  /// slice of the held patch, whose loads they give time to land.
  template <class Start, class End>
  __device__ void accompany(Start start, End end) {
    int stages_left = work_.stages;
    unsigned round = 0;
#pragma unroll 1
    do {
      const bool has_slice = slices_left() > 0;
      Loads loads;
      if (has_slice) request(loads);
#pragma unroll 1
      for (int stages = work_.stages_per_slice;; end()) {
        start();
        if (--stages_left == 0 || --stages == 0) break;
      }
      if (has_slice) finish(loads);
      stash(round++);
      end();
    } while (stages_left > 0);
  }

  /// Takes the coming patch's results. If the buffer holds half, the first half leaves at once.
  template <class Sums>
  __device__ void take(const Sums& sums) {
    hurry<1>(0);
    held_ = coming_;
    output_corner_ = corner_of(finisher_.output);
#pragma unroll
    for (int s = 0; s < side_count; ++s) side_corners_[s] = corner_of(finisher_.sides[s]);
    next_ = 0;
    buffer_.template store<0, Buffer::pieces / 2>(sums, lane_);
    if (!buffer_.holds_all()) hurry<std::min(Buffer::pieces, most_loads)>(Buffer::pieces);
    buffer_.template store<Buffer::pieces / 2, Buffer::pieces>(sums, lane_);
  }

  __device__ void end() {
    ptx::await_copies<0>();
    hurry<std::min(Buffer::slices, most_loads)>(0);
  }

 private:
  /// For as many slices as the registers hold.
  static constexpr int most_loads = Arch::is_hopper ? 4 / side_count : 1;

  /// What a lane loads for a slice. An absent side is zeros.
  struct Loads {
    Row row;
    Words chunks[lines][side_count]{};
    std::uint32_t edges[side_count][2]{};
  };

  /// This lane's row of a slice, in one of the tensors.
  struct Place {
    unsigned first_row;
    int piece;
    int channel;
    bool exists;
    std::uintptr_t start;
    RowShare<T> share;

    __device__ Place(const Patch& patch, unsigned slice, unsigned lane, std::uintptr_t corner,
                     std::int64_t channel_stride)
        : first_row(slice % (2 * Groups) * 4),
          piece(static_cast<int>(slice % Buffer::slices / (2 * Groups))),
          channel(patch.first_channel + static_cast<int>(first_row + lane / 8)),
          exists(static_cast<int>(first_row + lane / 8) < patch.channels),
          start(start_from(corner, channel_stride)),
          share(Plain ? 0 : -static_cast<unsigned>(start) % plan::chunk_bytes,
                exists ? min(Buffer::piece_bytes,
                             patch.length * element_bytes<T> - piece * Buffer::piece_bytes)
                       : 0,
                lane % 8) {}

    __device__ std::uintptr_t start_from(std::uintptr_t corner, std::int64_t channel_stride) const {
      return corner + (first_row * element_bytes<T> * channel_stride +
                       static_cast<unsigned>(piece * Buffer::piece_bytes));
    }
    __device__ std::uintptr_t chunk(std::uintptr_t row, int i) const {
      return ptx::opaque(row + share.first_chunk()) + std::int64_t{i} * plan::line_bytes;
    }
  };

  /// This lane's row of the coming patch's first slice.
  template <class Void>
  __device__ std::uintptr_t corner_of(const BasicSignal<Void>& signal) const {
    const int channel = coming_.first_channel + static_cast<int>(lane_ / 8);
    return ptx::opaque(reinterpret_cast<std::uintptr_t>(row_of<T>(signal, coming_.sample, channel) +
                                                        coming_.position));
  }
  __device__ Place output_place(unsigned slice) const {
    return {held_, slice, lane_, output_corner_, finisher_.output.channel_stride};
  }

  __device__ bool stashes() const { return Arch::is_hopper && work_.plan.stashes; }
  __device__ bool is_ragged() const { return !Plain && alignment_.is_ragged; }
  __device__ bool sides_match() const { return Plain || alignment_.sides_match; }

  __device__ int slices_left() const { return Buffer::slices - static_cast<int>(next_); }

  /// Starts the loads for the next slice, or a later one. Finish it in the same round of any loop:
  /// ptxas waits for all loads at the top of each.
  __device__ void request(Loads& loads, unsigned later = 0) const {
    const Place place = output_place(next_ + later);
    loads.row.load(finisher_, place.channel, place.exists);
#pragma unroll
    for (int s = 0; s < side_count; ++s) {
      if (finisher_.sides[s].data == nullptr || (s == stashed_side && stashes())) continue;
      const std::uintptr_t start =
          place.start_from(side_corners_[s], finisher_.sides[s].channel_stride);
#pragma unroll
      for (int i = 0; i < lines; ++i) {
        ptx::load_global_if(sides_match() && place.share.has_chunk(i), place.chunk(start, i),
                            loads.chunks[i][s]);
      }
      if constexpr (!Plain) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          ptx::load_global_if<sizeof(T)>(place.share.has_edge(i), start + place.share.edge(i),
                                         loads.edges[s][i]);
        }
      }
    }
  }

  __device__ void finish(Loads& loads) {
    const Place place = output_place(next_);
    if (stashes()) unstash(loads, place);
    if (!sides_match()) gather_sides(loads, place);
    const SharedAddress from = buffer_.row_of(next_, lane_ / 8);
    // As many chunks at once as the registers allow.
    constexpr bool is_tight = sizeof(T) == 2 && Columns == 256;
    constexpr int batch =
        side_count == 1 ? (is_tight && !Plain ? 2 : lines) : (is_tight || !Plain ? 1 : lines);
#pragma unroll
    for (int first = 0; first < lines; first += batch)
      finish_chunks<batch>(loads, place, from, first);
    if (is_ragged()) finish_edges(loads, place, from);
    loads.row.end(finisher_, place.channel, held_.stretch * Buffer::row_pieces + place.piece,
                  place.exists);
    ++next_;
  }

  /// Copies one side of a slice of the coming patch, in place of the held patch's. Call it for each
  /// slice in turn, once the held one is finished.
  __device__ void stash(unsigned slice) const {
    if (!stashes() || slice >= Buffer::slices) return;
    const Signal& side = finisher_.sides[stashed_side];
    const Place place(coming_, slice, lane_, corner_of(side), side.channel_stride);
    const std::uintptr_t start = place.start;
#pragma unroll
    for (int i = 0; i < lines; ++i) {
      ptx::copy_async_if(place.share.has_chunk(i), buffer_.stashed_chunk(slice, lane_, i),
                         place.chunk(start, i));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (sizeof(T) == 2 || !is_ragged() || !place.share.has_edge(i)) continue;
      ptx::copy_word_async(buffer_.stashed_word(slice, lane_, i), start + place.share.edge(i));
    }
    ptx::commit_copies();
  }

  /// Finishes slices without a pause until `left` remain, loading for `Batch` at once.
  template <int Batch>
  __device__ void hurry(int left) {
#pragma unroll 1
    while (slices_left() > left) {
      Loads loads[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        if (i == 0 || i < slices_left() - left) request(loads[i], i);
      }
#pragma unroll 1
      for (int count = min(Batch, slices_left() - left); count > 0; --count) {
        finish(loads[0]);
#pragma unroll
        for (int i = 1; i < Batch; ++i) loads[i - 1] = loads[i];
      }
    }
  }

  __device__ void unstash(Loads& loads, const Place& place) const {
    ptx::await_copies<Buffer::slices - 1>();
#pragma unroll
    for (int i = 0; i < lines; ++i) {
      loads.chunks[i][stashed_side] =
          ptx::load_shared_chunk(buffer_.stashed_chunk(next_, lane_, i));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (sizeof(T) == 2 || !is_ragged() || !place.share.has_edge(i)) continue;
      loads.edges[stashed_side][i] = ptx::load_shared<4>(buffer_.stashed_word(next_, lane_, i));
    }
  }

  /// For sides that are aligned otherwise than the output.
  __device__ void gather_sides(Loads& loads, const Place& place) const {
#pragma unroll
    for (int s = 0; s < side_count; ++s) {
      if (finisher_.sides[s].data == nullptr) continue;
      const std::uintptr_t start =
          place.start_from(side_corners_[s], finisher_.sides[s].channel_stride);
#pragma unroll 1
      for (int i = 0; i < lines && place.share.has_chunk(i); ++i) {
        const Words chunk = gather_chunk(pointer_to<const T>(place.chunk(start, i)));
#pragma unroll
        for (int k = 0; k < lines; ++k) {
          if (k == i) loads.chunks[k][s] = chunk;
        }
      }
    }
  }

  template <int Count>
  __device__ void finish_chunks(Loads& loads, const Place& place, SharedAddress from,
                                int first) const {
    Words values[Count];
    bool exist[Count];
    from += lane_ % 8 * plan::chunk_bytes + first * plan::line_bytes;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      values[i] = ptx::load_shared_chunk(from + i * plan::line_bytes);
      exist[i] = place.share.has_chunk(first + i);
    }
    if (is_ragged()) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const Words next = ptx::load_shared_chunk(from + i * plan::line_bytes + plan::chunk_bytes);
        values[i] = shift_chunk<T>(values[i], next, place.share.head());
      }
    }
    loads.row.template finish<Plain>(finisher_, values, loads.chunks + first, exist);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      ptx::store_global_if(finisher_.stores() && exist[i], place.chunk(place.start, first + i),
                           values[i]);
    }
  }

  /// A row's two ends ride in the first two words of an otherwise zero chunk.
  __device__ void finish_edges(Loads& loads, const Place& place, SharedAddress from) const {
    const RowShare<T>& share = place.share;
    Words values[1]{};
    Words sides[1][side_count]{};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (share.has_edge(i)) values[0].at[i] = ptx::load_shared<sizeof(T)>(from + share.edge(i));
#pragma unroll
      for (int s = 0; s < side_count; ++s) sides[0][s].at[i] = loads.edges[s][i];
    }
    loads.row.template finish<Plain>(finisher_, values, sides, {true});
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!finisher_.stores() || !share.has_edge(i)) continue;
      store_bits(pointer_to<T>(place.start + share.edge(i)), values[0].at[i]);
    }
  }

  const Finisher& finisher_;
  const Alignment& alignment_;
  const ConvWork& work_;
  Buffer buffer_;
  unsigned lane_;
  Patch coming_{};
  Patch held_{};
  std::uintptr_t output_corner_ = 0;
  std::uintptr_t side_corners_[side_count]{};
  unsigned next_ = Buffer::slices;
};

}  // namespace atrous::cuda
