// The copies of streams and substitutions. They move words, whatever the words mean.
#pragma once

#include "cuda/core/element.cuh"
#include "cuda/core/launch.cuh"
#include "cuda/engine/elements.cuh"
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

  static Pieces of(int64_t samples, int64_t channels, int64_t length, int size = piece_words) {
    const int64_t per_row = std::max<int64_t>(ceil_div(length, size), 1);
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
  [[nodiscard]] __device__ Place place(int piece, int size = piece_words, int lanes = 32) const {
    const auto [row, along] = per_row.divide(piece);
    const auto [sample, channel] = channels.divide(row);
    return {sample, channel, int64_t{along} * size + lane_index() % lanes};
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
    words[i] = column + int64_t{32} * i < part.length ? source[int64_t{32} * i] : 0;
#pragma unroll
  for (int i = 0; i < lane_words; ++i) {
    if (column + int64_t{32} * i < part.length) target[int64_t{32} * i] = words[i];
  }
}

struct OverlayJob {
  engine::Overlay overlay;
  Pieces pieces;
  /// The pieces leave out the columns of a patch that is there already.
  int64_t gap_first;
  int64_t gap_length;

  [[nodiscard]] __device__ int64_t past_gap(int64_t column) const {
    return column < gap_first ? column : column + gap_length;
  }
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
    return job.past_gap(first + int64_t{32} * i);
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

/// A piece of an interleaved halo. A warp reads 8 neighbours in each of its rows at a time, and a
/// lane writes 4 channels, so both take whole sectors.
inline constexpr int interleaved_channels = 16;
inline constexpr int interleaved_positions = 32;

template <class Arch, class T>
__global__ void __launch_bounds__(threads)
    interleave_kernel(const __grid_constant__ OverlayJob job) {
  constexpr int rounds = interleaved_positions / 8;
  const engine::Overlay& overlay = job.overlay;
  const int piece = static_cast<int>(blockIdx.x) * warps + warp_index();
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  if (piece >= job.pieces.count) return;

  const auto [sample, group, first_column] = job.pieces.place(piece, interleaved_positions, 8);
  const int channel = group * interleaved_channels + lane_index() / 8 * 4;
  const int64_t first = overlay.row(sample).target_first - overlay.reference_first;
  const T* const reference = row_of<T>(overlay.reference, 0, channel);
  float* const target = row_of<float>(overlay.target, sample, 0) + channel;

  std::uint32_t bits[rounds][4];
#pragma unroll
  for (int i = 0; i < rounds; ++i) {
    const int64_t position = first + job.past_gap(first_column + int64_t{8} * i);
    const bool is_known = position >= 0 && position < overlay.reference_length;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const T* const source = reference + j * overlay.reference.channel_stride + position;
      bits[i][j] = load_if(is_known && channel + j < overlay.channels, source);
    }
  }
#pragma unroll
  for (int i = 0; i < rounds; ++i) {
    const int64_t column = job.past_gap(first_column + int64_t{8} * i);
    const Words chunk = make_chunk<float>([&](int j) { return element_of<T>(bits[i][j], 0); });
    if (column < overlay.target_length) {
      *reinterpret_cast<Words*>(target + column * overlay.interleaved_width) = chunk;
    }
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
