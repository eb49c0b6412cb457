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
  static constexpr unsigned everything = ~0U >> (32 - size);

  int64_t first = 0;
  int64_t length = 0;  ///< Of the row.
  int quad_step = 0;
  int step = 1;
  Padding padding = Padding::zeros;
  bool wraps = false;             ///< Some value lies outside the row, in padding other than zeros.
  unsigned defined = everything;  ///< A bit for each value that has a source in the row.

  Place() = default;
  __device__ Place(int64_t first, int64_t length, int quad_step, int step = 1,
                   Padding padding = Padding::zeros)
      : first(first), length(length), quad_step(quad_step), step(step), padding(padding) {
    if (first >= 0 && first + offset(size - 1) < length) return;
    wraps = padding != Padding::zeros;
    if (padding == Padding::replicate) return;
    const int64_t reach =
        padding == Padding::zeros ? 0 : length - (padding == Padding::reflect ? 1 : 0);
    const int low = offset_of(-reach);
    const int high = offset_of(length + reach);
    if (step == 1) {
      defined = before(high);
      if (low > 0) defined &= ~before(low);
      return;
    }
    defined = 0;
    const auto count = static_cast<unsigned>(high - low);
    unrolled<size>([&](int i) {
      if (static_cast<unsigned>(offset(i) - low) < count) defined |= 1U << i;
    });
  }

  /// A bit for each value whose offset is below `end`, with a step of 1.
  [[nodiscard]] __device__ unsigned before(int end) const {
    unsigned bits = 0;
    unrolled<Quads>([&](int q) {
      const int ones = max(end - q * (quad_step - quad), 0);
      bits |= __funnelshift_lc(~0U, 0, ones) & 15U << quad * q;
    });
    return bits;
  }

  [[nodiscard]] __device__ int offset(int i) const {
    return i / quad * quad_step + i % quad * step;
  }
  /// Clamped to what an int holds.
  [[nodiscard]] __device__ int offset_of(int64_t position) const {
    return static_cast<int>(min(max(position - first, int64_t{0}), int64_t{1} << 30));
  }
  [[nodiscard]] __device__ bool has(int i) const { return (defined >> i & 1) != 0; }
  [[nodiscard]] __device__ bool has_quad(int q) const { return (~defined >> quad * q & 15) == 0; }
  [[nodiscard]] __device__ bool meets_quad(int q) const { return (defined >> quad * q & 15) != 0; }
  [[nodiscard]] __device__ bool is_whole_quads() const {
    return defined == (defined & 0x11111111) * 15;
  }

  /// Otherwise each value's address would be worked out ahead of a loop, and fill the registers.
  [[nodiscard]] __device__ Place pinned() const {
    Place copy = *this;
    copy.first = ptx::pinned(first);
    copy.defined = ptx::pinned(defined);
    if constexpr (Quads != wide_quads) {  // Those have constants, or no loop.
      copy.quad_step = ptx::pinned(quad_step);
      copy.step = ptx::pinned(step);
    }
    return copy;
  }

  __device__ __forceinline__ void fill_undefined(Bunch<Quads>& bunch, float value) const {
    if (defined != everything) bunch.change([&](float x, int i) { return has(i) ? x : value; });
  }

  /// Calls use(i, element) for each value that is defined.
  template <class Element, class Use>
  __device__ __forceinline__ void gather(const Element* row, Use use) const {
    const Element* const middle = ptx::pinned_global(row + first);
    if (padding == Padding::zeros || holds_in_warp(!wraps)) {
      return unrolled<size>([&](int i) {
        if (has(i)) use(i, middle[offset(i)]);
      });
    }
    // Beyond each end, the source moves forward, backward or not at all.
    const int direction = padding == Padding::circular ? 1 : padding == Padding::reflect ? -1 : 0;
    const int64_t last = length - 1;
    const Element* const left =
        ptx::pinned_global(row + direction * first + (direction > 0 ? length : 0));
    const Element* const right =
        ptx::pinned_global(left + (direction > 0 ? -2 * length : (1 - direction) * last));
    const int low = offset_of(0);
    const int high = offset_of(length);
    unrolled<size>([&](int i) {
      const bool is_left = offset(i) < low;
      const bool is_outside = is_left || offset(i) >= high;
      const Element* const outside = is_left ? left : right;
      const Element* const source =
          (is_outside ? outside : middle) + (is_outside ? direction : 1) * offset(i);
      if (has(i)) use(i, *source);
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
