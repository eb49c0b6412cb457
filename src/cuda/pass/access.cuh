// Loads and stores. The element type is a run-time value, which only these functions look at.
#pragma once

#include "cuda/pass/bunch.cuh"

namespace atrous::cuda::passes {

/// Calls `action` with an unsigned integer as wide as the type's elements.
template <class Action>
__device__ __forceinline__ void with_width(DataType type, Action action) {
  type == DataType::f32 ? action(std::uint32_t{}) : action(std::uint16_t{});
}

template <class Void>
__host__ __device__ Void* advance(Void* data, DataType type, int64_t elements) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  return static_cast<Byte*>(data) + elements * size_of(type);
}

template <class Void>
__device__ Void* row_start(const BasicSignal<Void>& signal, DataType type, Row row) {
  return advance(signal.data, type,
                 row.sample * signal.batch_stride + row.channel * signal.channel_stride);
}

/// The elements between the previous aligned quad's start and `data`.
__host__ __device__ inline int into_quad(const void* data, DataType type) {
  const auto address = static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(data));
  return static_cast<int>((type == DataType::f32 ? address / 4 : address / 2) % quad);
}

/// How many more positions cover a row when its quads are moved back to be aligned.
inline int alignment_slack(const Signal& signal, DataType type) {
  const bool is_aligned = into_quad(signal.data, type) == 0 &&
                          (signal.batch_stride | signal.channel_stride) % quad == 0;
  return is_aligned ? 0 : quad - 1;
}

/// A value of an optional array. It has no branch, so that the loads of several overlap.
__device__ inline float read_or(Array array, int64_t index, float absent) {
  const auto address = reinterpret_cast<std::uintptr_t>(advance(array.data, array.type, index));
  const bool is_wide = array.type == DataType::f32;
  std::uint32_t wide = __float_as_uint(absent);
  std::uint32_t bits = 0;
  ptx::load_global_if<4>(array.data != nullptr && is_wide, address, wide);
  ptx::load_global_if<2>(array.data != nullptr && !is_wide, address, bits);
  const float from_bits = array.type == DataType::f16 ? element_of<__half>(bits, 0)
                                                      : element_of<__nv_bfloat16>(bits, 0);
  return is_wide || array.data == nullptr ? __uint_as_float(wide) : from_bits;
}

/// A bunch's bits. Nothing waits for their loads until `unpack`.
template <int Quads>
struct Fetched {
  std::uint32_t words[quad * Quads] = {};
  bool is_packed = false;  ///< A word holds two values.

  [[nodiscard]] __device__ __forceinline__ Bunch<Quads> unpack(DataType type) const {
    Bunch<Quads> bunch;
    const auto convert = [&]<class T>(T) {
      if (sizeof(T) == 2 && is_packed) {
        unrolled<quad * Quads>([&](int i) {
          bunch.at[i] = element_of<T>(words[i / quad * quad + i % quad / 2], i % 2);
        });
      } else {
        unrolled<quad * Quads>([&](int i) { bunch.at[i] = element_of<T>(words[i], 0); });
      }
    };
    if (type == DataType::f32) {
      convert(float{});
    } else {
      type == DataType::f16 ? convert(__half{}) : convert(__nv_bfloat16{});
    }
    return bunch;
  }
};

/// Where there is memory on both sides of the row, a quad may reach past its ends.
template <int Quads>
__device__ __forceinline__ Fetched<Quads> fetch(const void* row, DataType type,
                                                const Place<Quads>& place, bool has_margins) {
  Fetched<Quads> fetched;
  const void* const start = ptx::pinned_global(advance(row, type, place.first));
  fetched.is_packed =
      holds_in_warp(place.step == 1 && !place.wraps && into_quad(start, type) == 0 &&
                    (has_margins || place.is_whole_quads()));
  with_width(type, [&]<class Bits>(Bits) {
    if (!fetched.is_packed) {
      return place.pinned().gather(static_cast<const Bits*>(row),
                                   [&](int i, Bits bits) { fetched.words[i] = bits; });
    }
    unrolled<Quads>([&](int q) {
      if (!place.meets_quad(q)) return;
      const Bits* const source = static_cast<const Bits*>(start) + q * place.quad_step;
      std::uint32_t* const words = fetched.words + quad * q;
      if constexpr (sizeof(Bits) == 4) {
        const uint4 four = *reinterpret_cast<const uint4*>(source);
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
      } else {
        const uint2 two = *reinterpret_cast<const uint2*>(source);
        words[0] = two.x, words[1] = two.y;
      }
    });
  });
  return fetched;
}

/// A row of one of the signals of `values`.
template <int Quads>
__device__ __forceinline__ Fetched<Quads> fetch(const Signal& signal, const pass::Values& values,
                                                Row row, const Place<Quads>& place) {
  const bool is_between_rows = row.channel > 0 &&
                               row.channel + 1 < static_cast<int>(values.channels) &&
                               signal.channel_stride >= quad;
  return fetch(row_start(signal, values.type, row), values.type, place, is_between_rows);
}

/// The place has a step of 1.
template <class T, int Quads>
__device__ __forceinline__ void store_as(T* start, const Place<Quads>& place, bool is_aligned,
                                         const Bunch<Quads>& bunch) {
  unrolled<Quads>([&](int q) {
    T* const target = start + q * place.quad_step;
    const float* const values = bunch.at + quad * q;
    if (!is_aligned || !place.has_quad(q)) return;
    if constexpr (sizeof(T) == 4) {
      *reinterpret_cast<float4*>(target) = {values[0], values[1], values[2], values[3]};
    } else {
      *reinterpret_cast<uint2*>(target) = {ptx::pack<T>(values[0], values[1]),
                                           ptx::pack<T>(values[2], values[3])};
    }
  });
  if (is_aligned && place.is_whole_quads()) return;
  const Place<Quads> rest = place.pinned();
  unrolled<Quads>([&](int q) {
    if (is_aligned && rest.has_quad(q)) return;
    unrolled<quad>([&](int i) {
      if (rest.has(quad * q + i)) start[q * rest.quad_step + i] = T(bunch.at[quad * q + i]);
    });
  });
}

template <int Quads>
__device__ __forceinline__ void store(void* row, DataType type, const Place<Quads>& place,
                                      const Bunch<Quads>& bunch) {
  void* const start = ptx::pinned_global(advance(row, type, place.first));
  const bool is_aligned = into_quad(start, type) == 0;
  if (type == DataType::f32) {
    store_as(static_cast<float*>(start), place, is_aligned, bunch);
  } else if (type == DataType::f16) {
    store_as(static_cast<__half*>(start), place, is_aligned, bunch);
  } else {
    store_as(static_cast<__nv_bfloat16*>(start), place, is_aligned, bunch);
  }
}

}  // namespace atrous::cuda::passes
