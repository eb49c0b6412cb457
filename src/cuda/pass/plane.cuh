// A filter's values in shared memory, as floats, moved a quad at a time.
#pragma once

#include "cuda/pass/bunch.cuh"

namespace atrous::cuda::passes {

__device__ inline float4 quad_at(const float* floats) {
  return *reinterpret_cast<const float4*>(floats);
}

__device__ inline SharedAddress pinned_address(const float* floats) {
  return ptx::pinned(address_of(floats));
}

/// Stores the quads whose offsets are below `end`. The compiler would split a plain store into
/// four, whose banks conflict.
template <int Quads>
__device__ __forceinline__ void put_quads(const Bunch<Quads>& bunch, float* target, int step,
                                          int end) {
  const SharedAddress first = pinned_address(target);
  unrolled<Quads>([&](int q) {
    const Words chunk = make_chunk<float>([&](int i) { return bunch.at[quad * q + i]; });
    const int offset = q * step;
    if (offset < end) ptx::store_shared_chunk(first + offset * element_bytes<float>, chunk);
  });
}

/// Adds neighbouring taps, the first of which starts `Shift` after each aligned quad.
template <int Shift, int Taps, int Quads>
__device__ __forceinline__ void add_taps(const float* weights, const float* aligned, int step,
                                         Bunch<Quads>& sums) {
  static_assert(Shift + Taps <= quad + 1);
  float own[Taps];
  unrolled<Taps>([&](int tap) { own[tap] = weights[tap]; });
  unrolled<Quads>([&](int q) {
    const int offset = q * step;
    const float4 near = quad_at(aligned + offset);
    const float4 far = Shift + Taps == 1 ? near : quad_at(aligned + offset + quad);
    const float values[] = {near.x, near.y, near.z, near.w, far.x, far.y, far.z, far.w};
    unrolled<Taps * quad>([&](int i) {
      float& sum = sums.at[quad * q + i % quad];
      sum = fmaf(own[i / quad], values[Shift + i / quad + i % quad], sum);
    });
  });
}

/// Adds taps that lie `spacing` apart, from `offset` on. `step` leads from one quad to the next.
template <int Quads>
__device__ __forceinline__ void add_plane(const float* plane, int offset, int step,
                                          const float* weights, int taps, int spacing,
                                          Bunch<Quads>& sums) {
#pragma unroll 1
  do {
    const float* const aligned = plane + (offset & -quad);
    int added = 1;
    if ((offset & 1) != 0) {
      (offset & 2) == 0 ? add_taps<1, 1>(weights, aligned, step, sums)
                        : add_taps<3, 1>(weights, aligned, step, sums);
    } else if ((offset & 2) != 0) {
      add_taps<2, 1>(weights, aligned, step, sums);
    } else if (spacing != 1 || taps < quad) {
      add_taps<0, 1>(weights, aligned, step, sums);
    } else {
      add_taps<0, quad>(weights, aligned, step, sums);
      added = quad;
    }
    taps -= added;
    weights += added;
    offset += added * spacing;
  } while (taps > 0);
}

}  // namespace atrous::cuda::passes
