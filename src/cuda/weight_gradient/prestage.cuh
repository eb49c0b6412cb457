// Stages the weight gradient's operands once, into global memory, where many blocks would each have
// staged them. The ring then fills by plain copies.
#pragma once

#include "cuda/core/launch.cuh"
#include "cuda/stage/band.cuh"
#include "cuda/stage/plane.cuh"
#include "plan/weight_gradient_plan.hpp"

namespace atrous::cuda {

/// [sample][plane][row] chunks, then [sample][band][chunk][channel] chunks. Null if not in use.
struct Prestaged {
  Words* planes = nullptr;
  Words* bands = nullptr;
  plan::PrestagedShape shape{};

  __device__ Words* plane_at(int sample, int plane, std::int64_t row) const {
    return planes + (std::int64_t{sample} * shape.planes + plane) * shape.plane_chunks + row;
  }
  __device__ Words* band_at(int sample, int band, std::int64_t offset) const {
    return bands + (std::int64_t{sample} * shape.bands + band) * shape.band_chunks + offset;
  }
};

struct PrestageParams {
  Source x;
  Source dy;
  Prologue prologue;
  std::int64_t pad_left;
  Prestaged to;
  int plane_items;  // Of a sample.
  int items;
  Divisor sample_items;
  Divisor plane_parts;
  Divisor band_parts;
};

inline constexpr int prestage_warps = 8;
inline constexpr int prestage_warp_bytes = plan::plane_bytes(2, 2, plan::prestaged_part_chunks);

/// A warp stages one part of one plane or band.
template <class Arch, class T>
__global__ void __launch_bounds__(32 * prestage_warps, 4)
    prestage_kernel(const __grid_constant__ PrestageParams params) {
  constexpr int chunks = plan::prestaged_part_chunks;
  constexpr int overrun_bytes = 5 * plan::block_bytes;
  __shared__ __align__(128) std::byte shared[prestage_warps * prestage_warp_bytes + overrun_bytes];
  const int warp = warp_index();
  const SharedAddress buffer =
      address_of(shared) + warp * prestage_warp_bytes + plan::plane_lead_bytes;
  const int index = static_cast<int>(blockIdx.x) * prestage_warps + warp;
  ptx::await_previous_kernel();
  ptx::release_next_kernel();
  if (index >= params.items) return;
  const auto land = [] {
    ptx::commit_copies();
    ptx::await_copies<0>();
    __syncwarp();
  };

  const auto [sample, item] = params.sample_items.divide(index);
  Words* to = nullptr;
  if (item < params.plane_items) {
    const auto [plane, part] = params.plane_parts.divide(item);
    const Window<T> window(params.x, sample, std::int64_t{part} * chunks - params.pad_left, chunks);
    const Channels channels = window.channels_of(plane);
    request_plane(window, channels, Plane{buffer});
    request_norms<T>(params.prologue, channels, params.x.channels, Plane{buffer}.lead());
    land();
    stage_plane<T, false>(window, params.prologue, channels, Part::whole, Plane{buffer},
                          Plane{buffer}.lead());
    to = params.to.plane_at(sample, plane, std::int64_t{part} * chunks);
  } else {
    constexpr int length = chunks / plan::band_channels * chunk_elements<T>;
    const auto [band, part] = params.band_parts.divide(item - params.plane_items);
    const Window<T> window(params.dy, sample, std::int64_t{part} * length, length);
    request_band(window, band * plan::band_channels, Band{buffer});
    land();
    stage_band<T, false>(window, band * plan::band_channels, Part::whole, false, Band{buffer});
    to = params.to.band_at(sample, band, std::int64_t{part} * chunks);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < chunks; i += 32) {
    to[i + lane_index()] = ptx::load_shared_chunk(buffer + (i + lane_index()) * plan::chunk_bytes);
  }
}

template <class Arch, class T>
void launch_prestage(const plan::ConvShape& shape, const Source& x, const Source& dy,
                     const Prologue& prologue, const Prestaged& to, const Context& context) {
  const auto plane_parts = static_cast<int>(to.shape.plane_chunks / plan::prestaged_part_chunks);
  const auto band_parts = static_cast<int>(to.shape.band_chunks / plan::prestaged_part_chunks);
  const int plane_items = to.shape.planes * plane_parts;
  const int sample_items = plane_items + to.shape.bands * band_parts;
  const int items = static_cast<int>(shape.batch) * sample_items;
  launch<Arch, prestage_kernel<Arch, T>>(
      {ceil_div(items, prestage_warps), 32 * prestage_warps}, context,
      PrestageParams{x, dy, prologue, shape.pad_left, to, plane_items, items, Divisor(sample_items),
                     Divisor(plane_parts), Divisor(band_parts)});
}

}  // namespace atrous::cuda
