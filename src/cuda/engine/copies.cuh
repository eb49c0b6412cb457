// The copies of streams and substitutions. They move words, whatever the words mean.
#pragma once

#include "cuda/core/element.cuh"
#include "cuda/core/launch.cuh"
#include "cuda/ptx/sync.cuh"
#include "engine_kernels.hpp"

namespace atrous::cuda::copies {

using std::int64_t;

inline constexpr int threads = 256;
inline constexpr int warps = threads / 32;
/// A warp takes a piece of one row, with this many loads in flight in each lane.
inline constexpr int lane_words = 8;
inline constexpr int piece_words = 32 * lane_words;

/// Pieces are numbered by sample, channel and place in the row.
struct Pieces {
  Divisor per_row;
  Divisor channels;
  int count = 0;

  static Pieces of(int64_t samples, int64_t channels, int64_t length) {
    const int64_t per_row = ceil_div(length, piece_words);
    const int64_t count = samples * channels * per_row;
    if (count > std::numeric_limits<int>::max() / 2) throw Error("the tensor is too large");
    return {Divisor(static_cast<int>(per_row)), Divisor(static_cast<int>(channels)),
            static_cast<int>(count)};
  }

  struct Place {
    int sample;
    int channel;
    int64_t column;  ///< This lane's first.
  };
  [[nodiscard]] __device__ Place place(int piece) const {
    const auto [row, along] = per_row.divide(piece);
    const auto [sample, channel] = channels.divide(row);
    return {sample, channel, int64_t{along} * piece_words + lane_index()};
  }
};

/// As many as a launch's parameters hold.
struct CopyJob {
  struct Part {
    Signal source;
    MutableSignal target;
    int64_t length;
    Pieces pieces;
    int end_block;
  };
  static constexpr int max_parts = 46;
  Part parts[max_parts];
};
static_assert(sizeof(CopyJob) <= 4096);

template <class Arch, class Word>
__global__ void __launch_bounds__(threads) copy_kernel(const __grid_constant__ CopyJob job) {
  const int block = static_cast<int>(blockIdx.x);
  int index = 0;
  while (job.parts[index].end_block <= block) ++index;
  const CopyJob::Part& part = job.parts[index];
  const int piece = (part.end_block - 1 - block) * warps + warp_index();
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  if (piece >= part.pieces.count) return;

  const auto [sample, channel, column] = part.pieces.place(piece);
  const Word* const source = row_of<Word>(part.source, sample, channel) + column;
  Word* const target = row_of<Word>(part.target, sample, channel) + column;
  Word words[lane_words];
#pragma unroll
  for (int i = 0; i < lane_words; ++i)
    words[i] = column + 32 * i < part.length ? source[32 * i] : 0;
#pragma unroll
  for (int i = 0; i < lane_words; ++i) {
    if (column + 32 * i < part.length) target[32 * i] = words[i];
  }
}

struct OverlayJob {
  engine::Overlay overlay;
  Pieces pieces;
  /// The pieces leave out the columns of a patch that is there already.
  int64_t gap_first;
  int64_t gap_length;
};

template <class Arch, class Word>
__global__ void __launch_bounds__(threads) overlay_kernel(const __grid_constant__ OverlayJob job) {
  const engine::Overlay& overlay = job.overlay;
  const int piece = static_cast<int>(blockIdx.x) * warps + warp_index();
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  if (piece >= job.pieces.count) return;

  const auto [sample, channel, first_column] = job.pieces.place(piece);
  const engine::Overlay::Row row = overlay.row(sample);
  const Word* const reference = row_of<Word>(overlay.reference, 0, channel);
  const Word* const patch = row_of<Word>(overlay.patch, row.patch_sample, channel);
  Word* const target = row_of<Word>(overlay.target, row.target_sample, channel);
  const auto column_of = [&, first = first_column](int i) {
    const int64_t column = first + 32 * i;
    return column < job.gap_first ? column : column + job.gap_length;
  };

  Word words[lane_words];
#pragma unroll
  for (int i = 0; i < lane_words; ++i) {
    const int64_t position = row.target_first + column_of(i);
    const auto in_reference = static_cast<std::uint64_t>(position - overlay.reference_first);
    const auto in_patch = static_cast<std::uint64_t>(position - row.patch_first);
    const bool is_patched = in_patch < static_cast<std::uint64_t>(overlay.patch_length);
    const Word* const source = is_patched ? patch + in_patch : reference + in_reference;
    const bool is_known = in_reference < static_cast<std::uint64_t>(overlay.reference_length);
    words[i] = is_known ? *source : static_cast<Word>(overlay.filler() * 0x01010101U);
  }
#pragma unroll
  for (int i = 0; i < lane_words; ++i) {
    if (column_of(i) < overlay.target_length) target[column_of(i)] = words[i];
  }
}

/// Parameters carry the table, because a copy from host memory may wait for the device.
struct UploadJob {
  static constexpr int max_changes = 126;
  engine::Change changes[max_changes];
  engine::Change* target;
  int count;
};
static_assert(sizeof(UploadJob) <= 4096 && UploadJob::max_changes <= threads);

template <class Arch>
__global__ void __launch_bounds__(threads) upload_kernel(const __grid_constant__ UploadJob job) {
  const int index = static_cast<int>(threadIdx.x);
  const engine::Change change = job.changes[min(index, job.count - 1)];
  ptx::release_next_kernel();
  ptx::await_previous_kernel();
  if (index < job.count) job.target[index] = change;
}

}  // namespace atrous::cuda::copies
