// Training's own kernels are jobs, written once for all back ends. A row job works on a segment of
// a row, a span at a time. The back end's `Lanes` say how, through:
//   count                      the positions in a `Math::Values`: a vector's, or a warp's
//   Math                       as in pass_activations.hpp
//   Flags                      an integer for each lane
//   load(type, row, range)     a Pack of a row's first positions, with zeros outside the range
//   load_mask(row, end)        Flags of a row of 0s and 1s, with bit i for a Pack's value i
//   deal(bits_from)            the same from a function that gives 8 positions' bits
//   store(type, row, end, pack)
//   load_flags(bytes), store_flags(bytes, flags)     a byte for each lane
//   sum(values)                over the lanes, the same in each
//   is_first()                 whether this thread holds the first lane
//   read(array, index, absent)
#pragma once

#include <cstdint>

#include "atrous/views.hpp"
#include "host_device.hpp"

namespace atrous::training {

using std::int64_t;

inline constexpr int pack_size = 8;
inline constexpr int64_t longest_span = 256;
inline constexpr int64_t segment_length = 4 * longest_span;

template <class Values>
struct Pack {
  Values at[pack_size];
};

struct Interval {
  int64_t first;
  int64_t end;
};

/// What a row job covers. Each row is visited once for each tap.
struct Extent {
  int64_t batch = 0;
  int64_t channels = 0;
  int64_t length = 0;
  DataType type = DataType::f32;
  int64_t taps = 1;

  [[nodiscard]] ATROUS_INLINE int64_t row_segments() const {
    return (length + segment_length - 1) / segment_length;
  }
  [[nodiscard]] ATROUS_INLINE int64_t segments() const {
    return batch * channels * row_segments() * taps;
  }
  /// Signs take a bit for each position, in an order of the back end's own.
  [[nodiscard]] ATROUS_INLINE int64_t row_sign_bytes() const {
    return (length + longest_span - 1) / longest_span * (longest_span / pack_size);
  }
  [[nodiscard]] int64_t sign_bytes() const { return batch * channels * row_sign_bytes(); }
};

struct alignas(8) Sums {
  float first;
  float second;
};

/// Two sums for each segment, which an item job adds up. Null if none are wanted.
struct Parts {
  Sums* sums = nullptr;
  bool is_by_sample = false;  ///< [sample][channel][segment], or [channel][tap][sample][segment].
};

struct Place {
  int64_t sample;
  int64_t channel;
  int64_t tap;
  int64_t segment;
};

template <class Lanes>
struct Span {
  using Values = typename Lanes::Math::Values;
  using Flags = typename Lanes::Flags;

  const Extent& extent;
  int64_t sample;
  int64_t channel;
  int64_t first;

  /// Zeros past the row's end, and for an absent signal.
  [[nodiscard]] ATROUS_INLINE Pack<Values> read(Signal signal) const {
    return read(signal, extent.type);
  }
  [[nodiscard]] ATROUS_INLINE Pack<Values> read(Signal signal, DataType type) const {
    return read(signal, type, channel, {0, extent.length});
  }
  /// The signal's row `row` holds the positions `held`.
  [[nodiscard]] ATROUS_INLINE Pack<Values> read(Signal signal, DataType type, int64_t row,
                                                Interval held) const {
    if (signal.data == nullptr) return {};
    const int64_t end = held.end < extent.length ? held.end : extent.length;
    return Lanes::load(type, address(signal, type, row, first - held.first),
                       {held.first - first, end - first});
  }

  [[nodiscard]] ATROUS_INLINE int64_t offset_in(Signal signal) const {
    return sample * signal.batch_stride + channel * signal.channel_stride + first;
  }
  /// Of a signal of bytes. The bits past the row's end may be anything.
  [[nodiscard]] ATROUS_INLINE Flags read_mask(Signal signal) const {
    if (signal.data == nullptr) return Flags{};
    return Lanes::load_mask(static_cast<const std::uint8_t*>(signal.data) + offset_in(signal),
                            extent.length - first);
  }

  /// Does nothing for an absent signal.
  ATROUS_INLINE void write(MutableSignal signal, const Pack<Values>& pack) const {
    write(signal, extent.type, pack);
  }
  ATROUS_INLINE void write(MutableSignal signal, DataType type, const Pack<Values>& pack) const {
    if (signal.data == nullptr) return;
    Lanes::store(type, address(signal, type, channel, first), extent.length - first, pack);
  }

  /// All set if there are none.
  [[nodiscard]] ATROUS_INLINE Flags read_signs(const std::uint8_t* signs) const {
    return signs == nullptr ? ~Flags{} : Lanes::load_flags(signs + sign_offset());
  }
  ATROUS_INLINE void write_signs(std::uint8_t* signs, Flags flags) const {
    if (signs != nullptr) Lanes::store_flags(signs + sign_offset(), flags);
  }

 private:
  /// An integer, since it may lie before the row.
  template <class Void>
  [[nodiscard]] ATROUS_INLINE std::uintptr_t address(BasicSignal<Void> signal, DataType type,
                                                     int64_t row, int64_t position) const {
    const int64_t offset = sample * signal.batch_stride + row * signal.channel_stride + position;
    return reinterpret_cast<std::uintptr_t>(signal.data) + offset * (type == DataType::f32 ? 4 : 2);
  }
  [[nodiscard]] ATROUS_INLINE int64_t sign_offset() const {
    return (sample * extent.channels + channel) * extent.row_sign_bytes() + first / pack_size;
  }
};

template <class Lanes, class Body>
ATROUS_INLINE void for_each_span(const Extent& extent, Place place, Body body) {
  const int64_t first = place.segment * segment_length;
  const int64_t end =
      first + segment_length < extent.length ? first + segment_length : extent.length;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int64_t t = first; t < end; t += pack_size * Lanes::count) {
    body(Span<Lanes>{extent, place.sample, place.channel, t});
  }
}

template <class Body>
ATROUS_INLINE void for_each_in_pack(Body body) {
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int i = 0; i < pack_size; ++i) body(i);
}

template <class Lanes, class Values>
ATROUS_INLINE void save_sums(Parts parts, const Extent& extent, Place place, Values first,
                             Values second) {
  if (parts.sums == nullptr) return;
  const int64_t row = parts.is_by_sample
                          ? place.sample * extent.channels + place.channel
                          : (place.channel * extent.taps + place.tap) * extent.batch + place.sample;
  const Sums sums{Lanes::sum(first), Lanes::sum(second)};
  if (Lanes::is_first()) parts.sums[row * extent.row_segments() + place.segment] = sums;
}

}  // namespace atrous::training
