// A warp's way out. Its results wait in a buffer, and leave a slice at a time while the next tile
// is multiplied: a multiprocessor stores too slowly to wait for. Eight lanes finish a row in whole
// chunks, and its ragged ends one element to a lane.
//
// A Finisher says what finishing is. It has an `output`, `side_count` optional `sides` shaped like
// it, a `bias` unless it `is_gradient`, and a per-lane `Row` whose `finish` maps chunks.
#pragma once

#include "cuda/common/conv_work.cuh"
#include "cuda/common/result_buffer.cuh"

namespace atrous::cuda {

/// `Plain` code is a third as long. It needs aligned rows, and a Finisher that `is_plain`.
template <class Arch, class T, int Groups, int Columns, bool Plain, class Finisher>
class Epilogue {
  using Buffer = ResultBuffer<T, Groups, Columns>;
  using Share = RowShare<T>;
  static constexpr int lines = Buffer::lines;
  static constexpr int side_count = Finisher::side_count;
  static constexpr int stashed_side = side_count - 1;
  static constexpr int channel_step = plan::warp_channel_step(Arch::is_hopper, element_bytes<T>);

 public:
  __device__ Epilogue(const ConvParams<Finisher>& params, const ConvWork& work,
                      SharedAddress buffer)
      : finisher_(params.finisher),
        alignment_(params.alignment),
        work_(work),
        buffer_(buffer, work.plan.buffer_pieces),
        // The shuffle keeps the index in a register: reading it anew is slow.
        lane_(__shfl_sync(all_lanes, lane_index(), lane_index())) {}

  /// Names the patch that is about to be multiplied.
  __device__ void expect(const Patch& patch) { coming_ = patch; }

  /// Calls `start` and `end` for each turn of the coming patch. A round is a few turns, and one
  /// slice of the held patch, whose loads they give time to land.
  template <class Start, class End>
  __device__ void accompany(Start start, End end) {
    int turns_left = work_.plan.turns;
    unsigned round = 0;
#pragma unroll 1
    for (; next_ < slices() && turns_left > 0; turns_left -= work_.turns_per_slice) {
      Loads loads;
      request(loads, 0);
      Results<lines> results;
      if constexpr (fetches_early) results = fetch<lines>(0);
#pragma unroll 1
      for (int turns = work_.turns_per_slice;; end()) {
        start();
        if (--turns == 0) break;
      }
      finish(loads, fetches_early ? &results : nullptr);
      stash(round++);
      end();
    }
#pragma unroll 1
    for (; turns_left > 0; --turns_left) {
      start();
      stash(round++);
      end();
    }
  }

  /// Takes the coming patch's results. If the buffer holds half, the first half leaves at once.
  template <class Sums>
  __device__ void take(const Sums& sums) {
    hurry<1>(slices());
    held_ = coming_;
    next_ = 0;
    buffer_.template store<0, Buffer::pieces / 2>(sums, lane_);
    locate();
    if (!buffer_.holds_all())
      hurry<std::min(Buffer::pieces, most_loads)>(std::min(slices(), unsigned{Buffer::pieces}));
    buffer_.template store<Buffer::pieces / 2, Buffer::pieces>(sums, lane_);
  }

  __device__ void end() {
    ptx::await_copies<0>();
    hurry<most_loads>(slices());
  }

 private:
  /// Slices go down all rows of the patch, and then on to the rows' next piece. Through a run of
  /// them a lane's rows are equally aligned, so its share stays the same.
  static constexpr int piece_slices = 2 * Groups;
  static constexpr int run =
      Plain || 4 * channel_step * element_bytes<T> == plan::chunk_bytes ? piece_slices : 1;

  /// For as many slices as the registers hold.
  static constexpr int most_loads = Arch::is_hopper ? std::min(run, 4 / side_count) : 1;

  /// A lane's chunks are read from the buffer before the turn if the registers hold them, and
  /// otherwise after it, in batches.
  static constexpr bool fetches_early = Arch::is_hopper && side_count == 1;
  static constexpr bool is_tight = !Arch::is_hopper || (sizeof(T) == 2 && Columns == 256);
  static constexpr int batch =
      fetches_early || (Plain && (side_count == 1 || !is_tight)) ? lines : 1;
  static constexpr bool stashes_edges = !Plain && sizeof(T) == 4;

  /// What a lane loads for a slice. An absent side is zeros.
  struct Loads {
    typename Finisher::Row row;
    Words chunks[lines][side_count];
    std::uint32_t edges[side_count][Share::edges];
  };

  /// A row's ends ride in the first words of one more, otherwise zero, chunk.
  template <int Count>
  struct Results {
    Words chunks[Count];
    Words edges;
  };

  __device__ static std::uintptr_t lines_after(std::uintptr_t chunk, int count) {
    return chunk + std::int64_t{count} * plan::line_bytes;
  }

  __device__ int row_in(unsigned slice) const {
    return static_cast<int>(slice % piece_slices * 4 + lane_ / 8);
  }
  __device__ static int piece_in(unsigned slice) {
    return static_cast<int>(slice / piece_slices % Buffer::row_pieces);
  }
  __device__ int channel_in(const Patch& patch, unsigned slice) const {
    return patch.first_channel + row_in(slice) * channel_step;
  }

  /// Where this lane's row of a slice starts.
  template <class Void>
  __device__ std::uintptr_t start_in(const BasicSignal<Void>& signal, const Patch& patch,
                                     unsigned slice) const {
    const std::int64_t position =
        patch.position + piece_in(slice) * Buffer::piece_bytes / element_bytes<T>;
    return reinterpret_cast<std::uintptr_t>(
        row_of<T>(signal, patch.sample, channel_in(patch, slice)) + position);
  }
  __device__ Share share_in(const Patch& patch, unsigned slice, std::uintptr_t start) const {
    const int bytes = patch.length * element_bytes<T> - piece_in(slice) * Buffer::piece_bytes;
    return {Plain ? 0 : -static_cast<unsigned>(start) % plan::chunk_bytes,
            min(Buffer::piece_bytes, bytes), lane_ % 8};
  }
  template <class Void>
  __device__ static std::int64_t slice_pitch(const BasicSignal<Void>& signal) {
    return signal.channel_stride * (4 * channel_step * element_bytes<T>);
  }

  /// Finds this lane's first chunk of the next slice in each tensor.
  __device__ void locate() {
    const std::uintptr_t start = start_in(finisher_.output, held_, next_);
    share_ = share_in(held_, next_, start);
    output_ = start + share_.first_chunk();
#pragma unroll
    for (int s = 0; s < side_count; ++s)
      sides_[s] = start_in(finisher_.sides[s], held_, next_) + share_.first_chunk();
  }

  __device__ void advance() {
    ++next_;
    if (run < Buffer::slices && next_ % run == 0) return locate();
    output_ += slice_pitch(finisher_.output);
#pragma unroll
    for (int s = 0; s < side_count; ++s) sides_[s] += slice_pitch(finisher_.sides[s]);
  }

  __device__ unsigned slices() const { return work_.plan.slices; }
  __device__ bool stashes() const { return Arch::is_hopper && work_.plan.stashes; }
  __device__ bool sides_match() const { return Plain || alignment_.sides_match; }

  /// Starts the loads for the next slice, or a later one of its run. Finish it in the same round of
  /// any loop: ptxas waits for all loads at the top of each.
  __device__ void request(Loads& loads, unsigned later) const {
    loads = {};
    const bool exists = row_in(next_ + later) < held_.rows;
    loads.row.load(finisher_, channel_in(held_, next_ + later), exists);
#pragma unroll
    for (int s = 0; s < side_count; ++s) {
      const bool is_loaded =
          exists & (finisher_.sides[s].data != nullptr) & !(s == stashed_side && stashes());
      const std::uintptr_t from = sides_[s] + later * slice_pitch(finisher_.sides[s]);
#pragma unroll
      for (int i = 0; i < lines; ++i) {
        ptx::load_global_if(is_loaded & sides_match() & share_.has_chunk(i), lines_after(from, i),
                            loads.chunks[i][s]);
      }
#pragma unroll
      for (int i = 0; i < (Plain ? 0 : Share::edges); ++i) {
        ptx::load_global_if<sizeof(T)>(is_loaded & share_.has_edge(i), from + share_.edge(i),
                                       loads.edges[s][i]);
      }
    }
  }

  /// Reads some of the next slice's results, shifted to the output's alignment. The edges come with
  /// the last ones.
  template <int Count>
  __device__ Results<Count> fetch(int first) const {
    const SharedAddress from = buffer_.row_of(next_, lane_ / 8) + lane_ % 8 * plan::chunk_bytes;
    Results<Count> results{};
    Words following[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const SharedAddress chunk = from + (first + i) * plan::line_bytes;
      results.chunks[i] = ptx::load_shared_chunk(chunk);
      if (!Plain) following[i] = ptx::load_shared_chunk(chunk + plan::chunk_bytes);
    }
    if constexpr (!Plain) {
#pragma unroll
      for (int i = 0; i < (first + Count == lines ? Share::edges : 0); ++i) {
        ptx::load_shared_if<sizeof(T)>(share_.has_edge(i), from + share_.head() + share_.edge(i),
                                       results.edges.at[i]);
      }
#pragma unroll
      for (int i = 0; i < Count; ++i)
        results.chunks[i] = shift_chunk<T>(results.chunks[i], following[i], share_.head());
    }
    return results;
  }

  __device__ void finish(Loads& loads, const Results<lines>* fetched = nullptr) {
    const bool exists = row_in(next_) < held_.rows;
    if (stashes()) unstash(loads);
    if (!sides_match()) gather_sides(loads, exists);
    if constexpr (batch == lines) {
      finish_batch<!Plain>(loads, fetched != nullptr ? *fetched : fetch<lines>(0), 0, exists);
    } else {
#pragma unroll
      for (int first = 0; first + batch < lines; first += batch)
        finish_batch<false>(loads, fetch<batch>(first), first, exists);
      finish_batch<!Plain>(loads, fetch<batch>(lines - batch), lines - batch, exists);
    }
    loads.row.end(finisher_, channel_in(held_, next_),
                  held_.stretch * Buffer::row_pieces + piece_in(next_), exists);
    advance();
  }

  template <bool WithEdges>
  __device__ void finish_batch(Loads& loads, const Results<batch>& results, int first,
                               bool exists) const {
    constexpr int count = batch + (WithEdges ? 1 : 0);
    Words values[count]{};
    Words sides[count][side_count]{};
    bool exist[count];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      values[i] = results.chunks[i];
      exist[i] = share_.has_chunk(first + i);
#pragma unroll
      for (int s = 0; s < side_count; ++s) sides[i][s] = loads.chunks[first + i][s];
    }
    if constexpr (WithEdges) {
      values[batch] = results.edges;
      exist[batch] = true;
#pragma unroll
      for (int i = 0; i < Share::edges * side_count; ++i)
        sides[batch][i % side_count].at[i / side_count] =
            loads.edges[i % side_count][i / side_count];
    }
    loads.row.template finish<Plain>(finisher_, values, sides, exist);
    const bool stores = exists & finisher_.stores();
#pragma unroll
    for (int i = 0; i < batch; ++i)
      ptx::store_global_if(stores & exist[i], lines_after(output_, first + i), values[i]);
#pragma unroll
    for (int i = 0; i < (WithEdges ? Share::edges : 0); ++i) {
      ptx::store_global_if<sizeof(T)>(stores & share_.has_edge(i), output_ + share_.edge(i),
                                      values[count - 1].at[i]);
    }
  }

  /// Finishes slices without a pause up to `end`, loading for `Batch` at once.
  template <int Batch>
  __device__ void hurry(unsigned end) {
#pragma unroll 1
    while (next_ < end) {
      unsigned count = min(end - next_, Batch - next_ % Batch);
      Loads loads[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i) request(loads[i], i < count ? i : 0);
#pragma unroll 1
      for (; count > 0; --count) {
        finish(loads[0]);
#pragma unroll
        for (int i = 1; i < Batch; ++i) loads[i - 1] = loads[i];
      }
    }
  }

  /// Copies one side of a slice of the coming patch, in place of the held patch's. Call it for each
  /// slice in turn, once the held one is finished.
  __device__ void stash(unsigned slice) const {
    if (!stashes() || slice >= Buffer::slices) return;
    const std::uintptr_t start = start_in(finisher_.sides[stashed_side], coming_, slice);
    const Share share = share_in(coming_, slice, start);
    const std::uintptr_t from = ptx::opaque(start + share.first_chunk());
    const bool exists = row_in(slice) < coming_.rows;
#pragma unroll
    for (int i = 0; i < lines; ++i) {
      ptx::copy_async_if(exists & share.has_chunk(i), buffer_.stashed_chunk(slice, lane_, i),
                         lines_after(from, i));
    }
    if (stashes_edges && exists && share.has_edge(0))
      ptx::copy_word_async(buffer_.stashed_word(slice, lane_), from + share.edge(0));
    ptx::commit_copies();
  }

  __device__ void unstash(Loads& loads) const {
    ptx::await_copies<Buffer::slices - 1>();
#pragma unroll
    for (int i = 0; i < lines; ++i) {
      loads.chunks[i][stashed_side] =
          ptx::load_shared_chunk(buffer_.stashed_chunk(next_, lane_, i));
    }
    if constexpr (stashes_edges) {
      ptx::load_shared_if<4>(share_.has_edge(0), buffer_.stashed_word(next_, lane_),
                             loads.edges[stashed_side][0]);
    }
  }

  /// For sides that are aligned otherwise than the output.
  __device__ void gather_sides(Loads& loads, bool exists) const {
#pragma unroll
    for (int s = 0; s < side_count; ++s) {
      if (finisher_.sides[s].data == nullptr) continue;
#pragma unroll 1
      for (int i = 0; i < lines && exists && share_.has_chunk(i); ++i) {
        const Words chunk = gather_chunk(pointer_to<const T>(lines_after(sides_[s], i)));
#pragma unroll
        for (int k = 0; k < lines; ++k) {
          if (k == i) loads.chunks[k][s] = chunk;
        }
      }
    }
  }

  const Finisher& finisher_;
  const Alignment& alignment_;
  const ConvWork& work_;
  Buffer buffer_;
  unsigned lane_;
  Patch coming_{};
  Patch held_{};
  unsigned next_ = Buffer::slices;
  Share share_{0, 0, 0};
  std::uintptr_t output_ = 0;
  std::uintptr_t sides_[side_count]{};
};

}  // namespace atrous::cuda
