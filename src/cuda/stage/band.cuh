// One warp stages one band of dy: it requests the raw rows and, once they have landed, aligns and
// rounds them in place. See plan/layout.hpp.
#pragma once

#include "cuda/stage/window.cuh"

namespace atrous::cuda {

template <class T>
__device__ void request_band(const Window<T>& window, int first_channel, Band band) {
  window.template request<plan::band_channels>({first_channel}, band.start);
}

template <class T>
__device__ void keep_first(Words& chunk, int count) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int bytes = count * element_bytes<T> - 4 * i;
    chunk.at[i] = bytes >= 4 ? chunk.at[i] : bytes == 2 ? chunk.at[i] & 0xffffU : 0;
  }
}

/// Zeros follow the window's end, up to a multiple of 8 chunks. The whole warp's copies must have
/// landed. If asked to, returns a quarter of the sum of channel `lane % 8`.
template <class T, bool Split>
__device__ float stage_band(const Window<T>& window, int first_channel, Part part, bool wants_sum,
                            Band band) {
  if (window.is_empty(first_channel)) return 0;  // No result is kept from these columns.
  constexpr int width = chunk_elements<T>;
  const int channel = lane_index() % 8;
  const int lane_chunk = lane_index() / 8;
  const int shift = window.shift(first_channel + channel);
  const bool is_aligned = window.has_one_shift({first_channel}) && shift == 0;

  Words raw[2][2];  // Two chunks, each with the one that follows it.
  const auto read = [&](Band group) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i >= 2 && is_aligned) break;
      raw[i % 2][i / 2] =
          ptx::load_shared_chunk(group.start + window.raw_offset({first_channel}, channel,
                                                                 lane_chunk + i % 2 * 4 + i / 2));
    }
  };
  read(band);
  float sum = 0;
#pragma unroll 1
  for (int left = window.end; left > 0; left -= 8 * width, band = band.from_chunk(8)) {
    Words chunks[2] = {raw[0][0], raw[1][0]};
    if (!is_aligned) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        chunks[i] = shift_chunk<T>(raw[i][0], raw[i][1], shift * element_bytes<T>);
    }
    if (left > 8 * width) read(band.from_chunk(8));
    if (left < 8 * width) {
#pragma unroll
      for (int i = 0; i < 2; ++i) keep_first<T>(chunks[i], left - (lane_chunk + 4 * i) * width);
    }
    if (wants_sum) {
      float halves[2] = {};
#pragma unroll
      for (int i = 0; i < 2 * width; ++i) halves[i % 2] += element_of<T>(chunks[i % 2], i / 2);
      sum += halves[0] + halves[1];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (sizeof(T) == 4) {
        chunks[i] = make_chunk<T>(
            [&](int e) { return tf32_operand<Split>(element_of<T>(chunks[i], e), part); });
      }
      ptx::store_shared_chunk(band.chunk(channel, lane_chunk + 4 * i), chunks[i]);
    }
  }
  return sum;
}

}  // namespace atrous::cuda
