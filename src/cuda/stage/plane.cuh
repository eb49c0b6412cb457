// One warp stages one plane: it requests the raw rows and, once they have landed, normalises,
// activates and transposes them in place. See plan/layout.hpp.
#pragma once

#include "cuda/stage/transposers.cuh"

namespace atrous::cuda {

/// What happens to x on its way to the tensor cores.
struct Prologue {
  const ChannelNorm* norm = nullptr;
  Activation activation{};
};

template <class T, class Operand = T>
__device__ void request_plane(const Window<T>& window, Channels channels, Plane plane) {
  window.template request<chunk_elements<Operand>>(channels, plane.start);
}

template <class Operand>
__device__ void request_norms(const Prologue& prologue, Channels channels, int channel_count,
                              NormTable norms) {
  if (lane_index() >= chunk_elements<Operand>) return;
  const SharedAddress to = norms.at(lane_index());
  const int channel = channels.at(lane_index());
  if (prologue.norm != nullptr && channel < channel_count) {
    ptx::copy_async(to, prologue.norm + channel);
  } else {
    ptx::store_shared_chunk(to, identity_norm());
  }
}

/// Upwards, because a block's raw data is read before or with the writes that cover it. Reads may
/// run a little past the plane, but nothing comes of them.
template <class Transposer, class Function>
__device__ void transpose_blocks(const Transposer& transposer, SharedAddress at, int blocks,
                                 Function function) {
  constexpr int batch = Transposer::batch;
  decltype(transposer.read(at, 0)) raw[batch];
  constexpr int step = plan::block_bytes;
#pragma unroll
  for (int b = 0; b < batch; ++b) raw[b] = transposer.read(at + b * step, b);
#pragma unroll 1
  for (; blocks > batch; blocks -= batch, at += batch * step) {
    __syncwarp();
#pragma unroll
    for (int b = 0; b < batch; ++b) {
      transposer.write(at + b * step, raw[b], function);
      if (b < 2 || b + batch < blocks) raw[b] = transposer.read(at + (b + batch) * step, b);
    }
  }
  __syncwarp();
#pragma unroll
  for (int b = 0; b < batch; ++b) {
    if (b > 0 && b >= blocks) break;
    transposer.write(at + b * step, raw[b], function);
  }
}

template <class T, class Transposer>
__device__ void transpose_plane(const Transposer& transposer, const Window<T>& window,
                                const Prologue& prologue, Plane plane) {
  const int begin = window.begin >> 6 << 1;  // Even, as a raw group may span two blocks.
  const int blocks = ((window.end + transposer.reach() + 31) >> 5) - begin;
  const SharedAddress first = plane.block(begin);
  const Activation activation = prologue.activation;
  const auto transpose = [&](auto function) {
    transpose_blocks(transposer, first, blocks, function);
  };
  // Through is_relu, nvcc lays these branches out in another order.
  if (is_leaky_relu(activation) && activation.slope == 0) {
    transpose(Relu{});
  } else if (!is_identity(activation) || prologue.norm != nullptr) {
    with_kind(activation, transpose);
  } else {
    transpose(Unchanged{});
  }
}

__device__ inline void zero_rows(Plane plane, int begin, int end) {
#pragma unroll 1
  for (int row = begin + lane_index(); row < end; row += 32) {
    ptx::store_shared_chunk(plane.row(row), {});
  }
}

/// The padding comes after the activation.
template <class T>
__device__ void pad_plane(const Window<T>& window, Plane plane) {
  if (window.begin == 0 && window.end == window.rows) return;
  __syncwarp();
  zero_rows(plane, 0, window.begin);
  zero_rows(plane, window.end, window.rows);
}

/// The whole warp's copies must have landed. An fp32 plane can end up `skew` bytes early.
template <class T, bool Split>
__device__ void stage_plane(const Window<T>& window, const Prologue& prologue, Channels channels,
                            Part part, Plane plane, NormTable norms, int skew = 0) {
  if (window.is_empty(channels.first)) return zero_rows(plane.moved_by(-skew), 0, window.rows);
  if constexpr (sizeof(T) == 4) {
    transpose_plane(WordTransposer<Split>(window, channels, norms, part, skew), window, prologue,
                    plane);
  } else if (ptx::has_store_matrices && window.has_one_shift(channels)) {
    transpose_plane(PositionPairTransposer<T, ptx::has_store_matrices>(window, channels, norms),
                    window, prologue, plane);
  } else if (channels.are_paired() || window.has_one_shift(channels)) {
    transpose_plane(ChannelPairTransposer<T>(window, channels, norms), window, prologue, plane);
  } else {
    transpose_plane(PositionPairTransposer<T, false>(window, channels, norms), window, prologue,
                    plane);
  }
  pad_plane(window, plane.moved_by(-skew));
}

}  // namespace atrous::cuda
