// A thread's values, which are a unit of channels at four positions, and their trips to memory.
#pragma once

#include "cuda/core/element.cuh"
#include "cuda/ptx/predicated.cuh"
#include "cuda/ptx/wide.cuh"
#include "plan/wide_job.hpp"

namespace atrous::cuda::wides {

using namespace atrous::wide;

inline constexpr int spots = item_positions / 32;

struct Values {
  float at[spots][unit];

  /// function(value, spot, channel) gives each new value.
  template <class Function>
  __device__ __forceinline__ void change(Function function) {
    unrolled<unit>(
        [&](int c) { unrolled<spots>([&](int s) { at[s][c] = function(at[s][c], s, c); }); });
  }
};

/// Where a thread's values belong.
struct Place {
  int first_channel;
  int channels;  ///< The unit's that exist.
  Job::Spot at[spots];
};

/// Keeps the compiler from preparing every kind of transfer ahead, in registers that it lacks.
__device__ __forceinline__ void pin(Place& place) {
  asm volatile("" : "+r"(place.first_channel), "+r"(place.channels));
  unrolled<spots>([&](int s) {
    asm volatile("" : "+r"(place.at[s].sample), "+r"(place.at[s].position));
  });
}

template <class T>
inline constexpr int unit_chunks = unit / atrous::cuda::chunk_elements<T>;

/// Calls visit(spot, chunk of the unit, whether it is in the tensor, its address).
template <class T, class Visit>
__device__ __forceinline__ void for_each_chunk(const Transfer& tensor, const Place& place,
                                               Visit visit) {
  // No blocked tensor has 2^32 chunks.
  const auto batch_stride = static_cast<unsigned>(tensor.batch_stride);
  const auto phase_stride = static_cast<unsigned>(tensor.channel_stride);
  const unsigned plane_stride = phase_stride * tensor.phases.value();
  const unsigned first = place.first_channel / unit * unit_chunks<T> * plane_stride;
  unsigned chunks[spots];
  unrolled<spots>([&](int s) { chunks[s] = place.at[s].position - tensor.origin; });
  if (tensor.phases.value() > 1) {
    unrolled<spots>([&](int s) {
      const auto [row, phase] = tensor.phases.divide(static_cast<int>(chunks[s]));
      chunks[s] = phase * phase_stride + row;
    });
  }
  unrolled<spots>([&](int s) {
    const unsigned chunk = place.at[s].sample * batch_stride + chunks[s] + first;
    unrolled<unit_chunks<T>>([&](int i) {
      const Words* const address = static_cast<Words*>(tensor.data) + (chunk + i * plane_stride);
      visit(s, i, tensor.has(place.at[s].position), reinterpret_cast<std::uintptr_t>(address));
    });
  });
}

/// Calls visit(spot, channel, whether it is in the tensor, its address) for the unit's channels.
template <class T, class Visit>
__device__ __forceinline__ void for_each_element(const Transfer& tensor, const Place& place,
                                                 Visit visit) {
  std::uintptr_t addresses[spots];
  unrolled<spots>([&](int s) {
    const auto [sample, position] = place.at[s];
    const T* const element =
        static_cast<T*>(tensor.data) + tensor.element_at(sample, place.first_channel, position);
    addresses[s] = reinterpret_cast<std::uintptr_t>(element);
  });
  const std::uintptr_t step = tensor.channel_stride * sizeof(T);
#pragma unroll
  for (int c = 0; c < unit; ++c) {
    if (c == place.channels) break;
    unrolled<spots>([&](int s) {
      visit(s, c, tensor.has(place.at[s].position), addresses[s]);
      addresses[s] = ptx::opaque(addresses[s] + step);
    });
  }
}

template <class T>
__device__ __forceinline__ void fetch_blocked(const Transfer& from, const Place& place,
                                              Values& values) {
  Words chunks[spots][unit_chunks<T>];
  for_each_chunk<T>(from, place, [&](int s, int i, bool exists, std::uintptr_t address) {
    chunks[s][i] = {};
    ptx::load_cached_if(exists, address, chunks[s][i]);
  });
  values.change([&](float, int s, int c) {
    if constexpr (sizeof(T) == 2) return element_of<T>(chunks[s][0], c);
    return __uint_as_float(chunks[s][c / 4 % unit_chunks<T>].at[c % 4] - half_tf32_step);
  });
}

template <class T>
__device__ __forceinline__ void store_blocked(const Transfer& to, const Place& place,
                                              const Values& values) {
  constexpr int per_chunk = atrous::cuda::chunk_elements<T>;
  Words chunks[spots][unit_chunks<T>];
  unrolled<spots>([&](int s) {
    unrolled<unit_chunks<T>>([&](int i) {
      chunks[s][i] = make_chunk<T>([&](int c) {
        const float value = values.at[s][i * per_chunk + c];
        if constexpr (sizeof(T) == 2) return value;
        // Arithmetic gives only the NaN of the most bits, whose step would carry into its sign.
        constexpr int step = half_tf32_step;
        return __int_as_float(min(__float_as_int(value), 0x7fffffff - step) + step);
      });
    });
  });
  if (place.channels < unit) {
    unrolled<4 * unit_chunks<T>>([&](int word) {
      const int bits = place.channels * 8 * element_bytes<T> - 32 * word;
      const unsigned mask = bits <= 0 ? 0 : bits == 16 ? 0xffffU : ~0U;
      unrolled<spots>([&](int s) { chunks[s][word / 4].at[word % 4] &= mask; });
    });
  }
  for_each_chunk<T>(to, place, [&](int s, int i, bool exists, std::uintptr_t address) {
    ptx::store_chunk_if(exists, address, chunks[s][i]);
  });
}

template <class T>
__device__ __forceinline__ void fetch_rows(const Transfer& from, const Place& place,
                                           Values& values) {
  std::uint32_t bits[spots][unit] = {};
  for_each_element<T>(from, place, [&](int s, int c, bool exists, std::uintptr_t address) {
    ptx::load_global_if<sizeof(T)>(exists, address, bits[s][c]);
  });
  values.change([&](float, int s, int c) {
    const float value = element_of<T>(bits[s][c], 0);
    return sizeof(T) == 4 ? ptx::with_usual_nan(value) : value;
  });
}

template <class T>
__device__ __forceinline__ void store_rows(const Transfer& to, const Place& place,
                                           const Values& values) {
  for_each_element<T>(to, place, [&](int s, int c, bool exists, std::uintptr_t address) {
    const float value = values.at[s][c];
    if constexpr (sizeof(T) == 4) {
      ptx::store_bits_if<4>(exists, address, __float_as_uint(value));
    } else {
      ptx::store_bits_if<2>(exists, address, ptx::pack<T>(value, 0));
    }
  });
}

__device__ __forceinline__ Values fetch(const Transfer& from, DataType type, const Place& place) {
  Values values;
  visit_type(type, [&]<class T>(T) {
    if (from.is_blocked) return fetch_blocked<T>(from, place, values);
    fetch_rows<T>(from, place, values);
  });
  return values;
}

__device__ __forceinline__ void store(const Transfer& to, DataType type, const Place& place,
                                      const Values& values) {
  visit_type(type, [&]<class T>(T) {
    if (to.is_blocked) return store_blocked<T>(to, place, values);
    store_rows<T>(to, place, values);
  });
}

}  // namespace atrous::cuda::wides
