// Runs the row jobs on one instruction set's vectors.
#pragma once

#include "cpu/pass/vector_math.hpp"
#include "cpu/simd/patch_access.hpp"
#include "cpu/training/row_kernels.hpp"

namespace atrous::cpu::ATROUS_ISA {
namespace {

using Pack = training::Pack<Floats>;
using Bytes = std::uint8_t __attribute__((vector_size(lanes)));

constexpr int64_t span_length = training::pack_size * lanes;
static_assert(training::longest_span % span_length == 0);

inline void* element(DataType type, std::uintptr_t row, int64_t position) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(row + position * (type == DataType::f32 ? 4 : 2));
}

struct VectorLanes {
  using Math = VectorMath;
  using Flags = Mask;
  static constexpr int64_t count = lanes;

  [[gnu::noinline]] static Pack load(DataType type, std::uintptr_t row, training::Interval held) {
    const int64_t first = held.first > 0 ? held.first : 0;
    const int64_t length = (held.end < span_length ? held.end : span_length) - first;
    const Patch source{element(type, row, first), 0};
    Pack pack;
    if (length == span_length) {
      for_each_place({type, 1, span_length},
                     [&](auto place) { pack.at[place.position / lanes] = place.read(source); });
      return pack;
    }
    float values[span_length + lanes]{};
    for_each_place({type, length > 0, length}, [&](auto place) {
      ATROUS_ISA::store(values + first + place.position, place.read(source));
    });
    __builtin_memcpy(&pack, values, sizeof pack);
    return pack;
  }

  [[gnu::noinline]] static Flags load_mask(const std::uint8_t* row, int64_t end) {
    std::uint8_t last[span_length]{};
    if (end < span_length) row = static_cast<std::uint8_t*>(__builtin_memcpy(last, row, end));
    Flags flags{};
    for (int i = 0; i < training::pack_size; ++i) flags |= load_flags(row + i * lanes) << i;
    return flags;
  }

  template <class Bits>
  static Flags deal(Bits bits_from) {
    std::uint8_t bytes[span_length];
    for (int first = 0; first < span_length; first += 8) {
      const int bits = bits_from(first);
      for (int i = 0; i < 8; ++i) bytes[first + i] = bits >> i & 1;
    }
    return load_mask(bytes, span_length);
  }

  [[gnu::noinline]] static void store(DataType type, std::uintptr_t row, int64_t end,
                                      const Pack& pack) {
    const MutablePatch target{element(type, row, 0), 0};
    for_each_place({type, 1, end < span_length ? end : span_length},
                   [&](auto place) { place.write(target, pack.at[place.position / lanes]); });
  }

  static Flags load_flags(const std::uint8_t* bytes) {
    return __builtin_convertvector(ATROUS_ISA::load<Bytes>(bytes), Flags);
  }
  static void store_flags(std::uint8_t* bytes, Flags flags) {
    ATROUS_ISA::store(bytes, __builtin_convertvector(flags, Bytes));
  }

  static float sum(Floats values) { return static_cast<float>(add_lanes(values)); }
  static bool is_first() { return true; }

  [[gnu::noinline]] static float read(Array array, int64_t index, float absent) {
    if (array.data == nullptr) return absent;
    const auto row = reinterpret_cast<std::uintptr_t>(array.data);
    float value = 0;
    for_each_place({array.type, 1, 1}, [&](auto place) {
      value = place.read({element(array.type, row, index), 0})[0];
    });
    return value;
  }
};

template <class Job>
[[gnu::flatten]] void run_segment(const Job& job, training::Place place) {
  job.template run<VectorLanes>(place);
}

template <class... Jobs>
constexpr RowKernels kernels_of(const std::variant<Jobs...>* /*jobs*/) {
  return {RowKernel<Jobs>{run_segment<Jobs>}...};
}

constexpr RowKernels row_kernels = kernels_of(static_cast<const training::RowJob*>(nullptr));

}  // namespace
}  // namespace atrous::cpu::ATROUS_ISA
