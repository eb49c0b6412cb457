// Where a lane's part of a slice lies in the epilogue's tensors. See epilogue.cuh.
#pragma once

#include "cuda/conv/result_buffer.cuh"
#include "cuda/conv/work.cuh"

namespace atrous::cuda {

/// Slices go down all rows of a patch, four at a time, and then on to the rows' next piece.
template <class T, int Groups, int Columns, bool IsAligned>
struct Slice {
  using Buffer = ResultBuffer<T, Groups, Columns>;
  static constexpr int piece_slices = 2 * Groups;

  const Patch& patch;
  unsigned index;
  unsigned lane;

  __device__ int row() const { return static_cast<int>(index % piece_slices * 4 + lane / 8); }
  __device__ int piece() const {
    return static_cast<int>(index / piece_slices % Buffer::row_pieces);
  }
  __device__ bool exists() const { return row() < patch.rows; }
  __device__ int channel(const ConvWork& work) const {
    return patch.first_channel + row() * work.plan.channel_step;
  }

  /// Counts the pieces that a channel is cut into, through the whole batch.
  __device__ int piece_in_batch(const ConvWork& work) const {
    return (patch.sample * work.stretches_per_sample + patch.stretch) * Buffer::row_pieces +
           piece();
  }

  /// Of this lane's row.
  template <class Void>
  __device__ std::uintptr_t start_in(const BasicSignal<Void>& signal, const ConvWork& work) const {
    const std::int64_t position = std::int64_t{patch.stretch} * work.plan.worker_length +
                                  piece() * Buffer::piece_bytes / element_bytes<T>;
    return reinterpret_cast<std::uintptr_t>(row_of<T>(signal, patch.sample, channel(work)) +
                                            position);
  }

  /// Where it can, a piece completes its last chunk with the next piece's first results.
  __device__ RowShare<T> share_from(std::uintptr_t start, const ConvWork& work) const {
    const int offset = piece() * Buffer::piece_bytes;
    const int length =
        patch.reach < work.plan.worker_length ? patch.reach : work.plan.worker_length;
    const int bytes = min(Buffer::piece_bytes, length * element_bytes<T> - offset);
    const unsigned head = IsAligned ? 0 : -static_cast<unsigned>(start) % plan::chunk_bytes;
    return {head,
            IsAligned
                ? bytes
                : min(bytes + static_cast<int>(head), patch.reach * element_bytes<T> - offset),
            piece() == 0 && (!work.plan.overlaps || patch.stretch == 0), lane % 8};
  }
};

}  // namespace atrous::cuda
