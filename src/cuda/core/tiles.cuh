// What lies in shared memory, by type. plan/layout.hpp says how each is arranged.
#pragma once

#include "cuda/core/element.cuh"

namespace atrous::cuda {

/// A ChannelNorm for each place of one plane or more.
struct NormTable {
  static_assert(sizeof(ChannelNorm) == plan::chunk_bytes);
  SharedAddress start;

  __device__ SharedAddress at(int place) const { return start + place * plan::chunk_bytes; }
  __device__ NormTable from(int place) const { return {at(place)}; }
};

/// A chunk of channels for each position of a window. Its lead lies before `start`.
struct Plane {
  SharedAddress start;

  /// The plane whose lead starts at `address`.
  __device__ static Plane behind_lead(SharedAddress address) {
    return {address + plan::plane_lead_bytes};
  }

  __device__ SharedAddress row(int index) const { return start + index * plan::chunk_bytes; }
  __device__ SharedAddress block(int index) const { return start + index * plan::block_bytes; }
  __device__ Plane from_row(int index) const { return {row(index)}; }
  __device__ Plane moved_by(int bytes) const { return {start + bytes}; }

  /// Its norms can travel in its lead, which is not written until they have been read.
  __device__ NormTable lead() const {
    static_assert(plan::plane_lead_bytes >= 8 * sizeof(ChannelNorm));
    return {start - plan::plane_lead_bytes};
  }
};

/// Eight channels of dy, with positions along the chunks.
struct Band {
  SharedAddress start;

  __device__ SharedAddress chunk(int channel, int index) const {
    return start + plan::band_offset(channel, index);
  }
  __device__ Band from_chunk(int index) const { return {chunk(0, index)}; }

  /// `position` starts a chunk.
  template <class T>
  __device__ Band from_position(int position) const {
    return {start + position * element_bytes<T> * plan::band_channels};
  }
};

/// Weights in the order of plan::first_packed_chunk.
struct PackedWeights {
  SharedAddress start;

  __device__ SharedAddress chunk(int index) const { return start + index * plan::chunk_bytes; }
  __device__ PackedWeights from_chunk(int index) const { return {chunk(index)}; }
};

}  // namespace atrous::cuda
