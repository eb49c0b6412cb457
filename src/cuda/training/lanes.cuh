// A warp as the row jobs' lanes. Neighbouring lanes take neighbouring elements, so rows may start
// anywhere, and a pack keeps enough loads in flight.
#pragma once

#include "cuda/core/element.cuh"
#include "cuda/pass/math.cuh"
#include "training/jobs/segment.hpp"

namespace atrous::cuda {

struct Scalars {
  __device__ static float read(Array array, std::int64_t index, float absent) {
    if (array.data == nullptr) return absent;
    const std::int64_t offset = index * size_of(array.type);
    return LoadedValue({static_cast<const char*>(array.data) + offset, array.type}, 0, 0).get();
  }
  __device__ static void write(MutableArray array, std::int64_t index, double value) {
    store_value(array, index, static_cast<float>(value));
  }
};

struct WarpLanes : Scalars {
  using Math = GpuMath;
  using Flags = int;
  using Pack = training::Pack<float>;
  static constexpr int count = 32;
  static constexpr int span_length = training::pack_size * count;
  static_assert(span_length == training::longest_span);

  __device__ static Pack load(DataType type, std::uintptr_t row, training::Interval held) {
    const int first = in_span(held.first);
    const auto length = static_cast<unsigned>(max(in_span(held.end) - first, 0));
    const auto is_held = [&](int i) {
      return static_cast<unsigned>(lane_index() - first + count * i) < length;
    };
    Pack pack;
    if (type == DataType::f32) {
      const float* const values = pointer_to<const float>(row) + lane_index();
      training::for_each_in_pack(
          [&](int i) { pack.at[i] = is_held(i) ? values[offset_of(i)] : 0; });
      return pack;
    }
    const std::uint16_t* const values = pointer_to<const std::uint16_t>(row) + lane_index();
    std::uint32_t bits[training::pack_size];
    training::for_each_in_pack([&](int i) { bits[i] = is_held(i) ? values[offset_of(i)] : 0; });
    training::for_each_in_pack([&](int i) {
      pack.at[i] = type == DataType::f16 ? element_of<__half>(bits[i], 0)
                                         : element_of<__nv_bfloat16>(bits[i], 0);
    });
    return pack;
  }

  /// A condition on each load would keep only two of them in flight.
  __device__ static Flags load_mask(const std::uint8_t* row, std::int64_t end) {
    const int last = in_span(end) - 1;
    int bytes[training::pack_size];
    training::for_each_in_pack([&](int i) { bytes[i] = row[min(lane_index() + count * i, last)]; });
    Flags flags = 0;
    training::for_each_in_pack([&](int i) { flags += bytes[i] << i; });
    return flags;
  }

  template <class Bits>
  __device__ static Flags deal(Bits bits_from) {
    const int own = bits_from(8 * lane_index());
    Flags flags = 0;
    training::for_each_in_pack([&](int i) {
      const int bits = __shfl_sync(all_lanes, own, (lane_index() + count * i) / 8);
      flags |= (bits >> lane_index() % 8 & 1) << i;
    });
    return flags;
  }

  __device__ static void store(DataType type, std::uintptr_t row, std::int64_t end,
                               const Pack& pack) {
    const int room = in_span(end) - lane_index();
    const auto store_as = [&]<class T>(T) {
      T* const values = pointer_to<T>(row) + lane_index();
      training::for_each_in_pack([&](int i) {
        if (count * i < room) values[offset_of(i)] = static_cast<T>(pack.at[i]);
      });
    };
    if (type == DataType::f32) return store_as(float{});
    if (type == DataType::f16) return store_as(__half{});
    store_as(__nv_bfloat16{});
  }

  __device__ static Flags load_flags(const std::uint8_t* bytes) { return bytes[lane_index()]; }
  __device__ static void store_flags(std::uint8_t* bytes, Flags flags) {
    bytes[lane_index()] = static_cast<std::uint8_t>(flags);
  }

  __device__ static float sum(float value) { return sum_over_lanes(value); }
  __device__ static bool is_first() { return lane_index() == 0; }

 private:
  __device__ static constexpr std::int64_t offset_of(std::int64_t index) { return count * index; }
  __device__ static int in_span(std::int64_t position) {
    return static_cast<int>(min(max(position, std::int64_t{0}), std::int64_t{span_length}));
  }
};

}  // namespace atrous::cuda
