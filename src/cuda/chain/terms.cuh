// What a step applies to each of the thread's two channels, before its convolution and after.
#pragma once

#include "cuda/chain/registers.cuh"

namespace atrous::cuda::chains {

/// The leading part of a Channel, which a step needs before it multiplies.
struct EarlyTerms {
  float mean;
  float scale;
  float shift;
  float weight_unit;
};

/// The thread's entries in the steps' tables. Nothing waits for a load until its value is used.
class ChannelTables {
 public:
  template <int Fold>
  __device__ ChannelTables(const Job& job, const Share<Fold>& share)
      : job_(job), own_(share.channel(0) * unsigned{sizeof(Channel)}) {}

  __device__ void load(int packed, EarlyTerms (&to)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 terms = __ldcg(reinterpret_cast<const float4*>(&entry(packed, half)));
      to[half] = {terms.x, terms.y, terms.z, terms.w};
    }
  }
  __device__ void load(int packed, float Channel::* term, float (&to)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) to[half] = __ldcg(&(entry(packed, half).*term));
  }

 private:
  [[nodiscard]] __device__ const Channel& entry(int packed, int half) const {
    const int channel = 8 * half;
    return reinterpret_cast<const Channel*>(job_.packed + (packed + own_))[channel];
  }

  const Job& job_;
  unsigned own_;
};

/// factor * value + offset.
struct Affine {
  float factors[2]{1, 1};
  float offsets[2]{};

  /// This, and then the norm.
  [[nodiscard]] __device__ Affine then(const EarlyTerms (&norm)[2]) const {
    Affine both;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      both.factors[half] = factors[half] * norm[half].scale;
      both.offsets[half] =
          fmaf(offsets[half] - norm[half].mean, norm[half].scale, norm[half].shift);
    }
    return both;
  }
  [[nodiscard]] __device__ Affine times(float factor) const {
    return {{factors[0] * factor, factors[1] * factor}, {offsets[0] * factor, offsets[1] * factor}};
  }

  [[nodiscard]] __device__ Affine times(const float (&of_half)[2]) const {
    return {{factors[0] * of_half[0], factors[1] * of_half[1]},
            {offsets[0] * of_half[0], offsets[1] * of_half[1]}};
  }

  [[nodiscard]] __device__ __forceinline__ float of(const Values& values, int i) const {
    return fmaf(values[i], factors[half_of(i)], offsets[half_of(i)]);
  }
  __device__ __forceinline__ void apply(Values& values, int group_count) const {
    for_each_value(group_count, [&](int i) { values[i] = of(values, i); });
  }
};

}  // namespace atrous::cuda::chains
