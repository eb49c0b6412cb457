// A thread's values, and their way from and to memory. The element type is a run-time value, which
// only these functions look at.
#pragma once

#include "cuda/core/element.cuh"
#include "cuda/pass/tiling.hpp"
#include "cuda/ptx/pinned.cuh"
#include "pass.hpp"

namespace atrous::cuda::passes {

using pass::Padding;

template <int Count, class Action>
__device__ __forceinline__ void unrolled(Action action) {
#pragma unroll
  for (int i = 0; i < Count; ++i) action(i);
}

/// Calls `action` with an unsigned integer as wide as the type's elements.
template <class Action>
__device__ __forceinline__ void with_width(DataType type, Action action) {
  type == DataType::f32 ? action(std::uint32_t{}) : action(std::uint16_t{});
}

/// Where the lanes agree on a path, one path's loads do not wait for the other's.
__device__ inline bool holds_in_warp(bool condition) {
  return __all_sync(__activemask(), condition) != 0;
}

template <class Void>
__device__ Void* advance(Void* data, DataType type, int64_t elements) {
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

template <int Quads>
struct Bunch {
  static constexpr int size = quad * Quads;
  float at[size];

  template <class Change>
  __device__ __forceinline__ void change(Change change) {
    unrolled<size>([&](int i) { at[i] = change(at[i], i); });
  }
};

/// The positions of a bunch's values in a row.
template <int Quads>
struct Place {
  static constexpr int size = quad * Quads;
  static constexpr unsigned everything = (1U << size) - 1;

  int64_t first = 0;
  int64_t length = 0;  ///< Of the row.
  int quad_step = 0;
  int step = 1;
  Padding padding = Padding::zeros;
  unsigned inside = 0;  ///< A bit for each value that lies in the row.

  Place() = default;
  __device__ Place(int64_t first, int64_t length, int quad_step, int step = 1,
                   Padding padding = Padding::zeros)
      : first(first), length(length), quad_step(quad_step), step(step), padding(padding) {
    const int span = offset(size - 1) + 1;
    inside = everything;
    if (first >= 0 && first + span <= length) return;
    const auto low = static_cast<int>(min(max(-first, int64_t{0}), int64_t{span}));
    const auto high = static_cast<int>(min(max(length - first, int64_t{0}), int64_t{span}));
    inside = 0;
    if (step == 1) {
      const auto bit = [](int index) { return 1U << min(max(index, 0), quad); };
      unrolled<Quads>([&](int q) {
        inside |= (bit(high - q * quad_step) - bit(low - q * quad_step)) << quad * q;
      });
    } else {
      unrolled<size>([&](int i) { inside |= unsigned{offset(i) >= low && offset(i) < high} << i; });
    }
  }

  [[nodiscard]] __device__ int offset(int i) const {
    return i / quad * quad_step + i % quad * step;
  }
  [[nodiscard]] __device__ bool has(int i) const { return (inside >> i & 1) != 0; }
  [[nodiscard]] __device__ bool has_quad(int q) const { return (inside >> quad * q & 15) == 15; }
  [[nodiscard]] __device__ bool wraps() const {
    return padding != Padding::zeros && inside != everything;
  }
  [[nodiscard]] __device__ bool is_whole_quads() const {
    return step == 1 && !wraps() && inside == (inside & 0x1111) * 15;
  }

  /// Otherwise each value's address would be worked out ahead of a loop, and fill the registers.
  [[nodiscard]] __device__ Place pinned() const {
    Place copy = *this;
    copy.first = ptx::pinned(first);
    copy.quad_step = ptx::pinned(quad_step);
    copy.step = ptx::pinned(step);
    copy.inside = ptx::pinned(inside);
    return copy;
  }

  /// Calls use(i, element) for each value that the row or its padding defines.
  template <class Element, class Use>
  __device__ __forceinline__ void gather(const Element* row, Use use) const {
    if (holds_in_warp(!wraps())) {
      const Element* const start = row + first;
      unrolled<size>([&](int i) {
        if (has(i)) use(i, start[offset(i)]);
      });
      return;
    }
    const int64_t last = length - 1;
    unrolled<size>([&](int i) {
      int64_t position = first + offset(i);
      if (padding == Padding::circular) {
        position += position < 0 ? length : position > last ? -length : 0;
      } else if (padding == Padding::reflect) {
        position = position < 0 ? -position : position > last ? 2 * last - position : position;
      }
      use(i, row[min(max(position, int64_t{0}), last)]);
    });
  }
};

/// A bunch's bits. Nothing waits for their loads until `unpack`.
template <int Quads>
struct Fetched {
  std::uint32_t words[quad * Quads] = {};
  bool is_packed = false;  ///< A word holds two values.

  [[nodiscard]] __device__ __forceinline__ Bunch<Quads> unpack(DataType type) const {
    Bunch<Quads> bunch;
    const auto convert = [&]<class T>(T) {
      if (sizeof(T) == 2 && is_packed) {
        unrolled<quad * Quads>([&](int i) { bunch.at[i] = element_of<T>(words[i & ~1], i % 2); });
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

template <int Quads>
__device__ __forceinline__ Fetched<Quads> fetch(const void* row, DataType type,
                                                const Place<Quads>& place) {
  Fetched<Quads> fetched;
  const void* const start = advance(row, type, place.first);
  fetched.is_packed = holds_in_warp(place.is_whole_quads() && into_quad(start, type) == 0);
  with_width(type, [&]<class Bits>(Bits) {
    if (!fetched.is_packed) {
      return place.pinned().gather(static_cast<const Bits*>(row),
                                   [&](int i, Bits bits) { fetched.words[i] = bits; });
    }
    unrolled<Quads>([&](int q) {
      if (!place.has(quad * q)) return;
      const Bits* const source = static_cast<const Bits*>(start) + q * place.quad_step;
      std::uint32_t* const words = fetched.words + quad * q;
      if constexpr (sizeof(Bits) == 4) {
        const uint4 four = *reinterpret_cast<const uint4*>(source);
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
      } else {
        const uint2 two = *reinterpret_cast<const uint2*>(source);
        words[0] = two.x, words[2] = two.y;
      }
    });
  });
  return fetched;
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
  unrolled<Quads>([&](int q) {
    if (is_aligned && place.has_quad(q)) return;
    unrolled<quad>([&](int i) {
      if (place.has(quad * q + i)) start[q * place.quad_step + i] = T(bunch.at[quad * q + i]);
    });
  });
}

template <int Quads>
__device__ __forceinline__ void store(void* row, DataType type, const Place<Quads>& place,
                                      const Bunch<Quads>& bunch) {
  void* const start = advance(row, type, place.first);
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
