// A thread's values, and where they lie in a row and its padding.
#pragma once

#include "cuda/core/element.cuh"
#include "cuda/pass/tiling.hpp"
#include "cuda/ptx/pinned.cuh"
#include "pass.hpp"

namespace atrous::cuda::passes {

using pass::Padding;

/// Where the lanes agree on a path, one path's loads do not wait for the other's.
__device__ inline bool holds_in_warp(bool condition) {
  return __all_sync(__activemask(), condition) != 0;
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

}  // namespace atrous::cuda::passes
