// Loads, stores and asynchronous copies.
#pragma once

#include <cstdint>

#include "cuda/ptx/sync.cuh"

namespace atrous::cuda::ptx {

/// Sixteen bytes: a chunk, or a thread's share of four 8 x 8 matrices.
struct alignas(16) Words {
  std::uint32_t at[4];
};

/// The value, with its origin hidden from the compiler, which then neither works it out again nor
/// takes its additions apart.
__device__ inline std::uintptr_t opaque(std::uintptr_t value) {
  asm("" : "+l"(value));
  return value;
}

__device__ inline void copy_async(SharedAddress to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// The conditions below are predicates rather than branches.

__device__ inline void copy_async_if(bool condition, SharedAddress to, std::uintptr_t from) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(
          to),
      "l"(from), "r"(int{condition})
      : "memory");
}

__device__ inline void copy_word_async(SharedAddress to, std::uintptr_t from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Hopper's copy engine. The barrier's phase does not end until the bytes have landed.
__device__ inline void copy_bulk(SharedAddress to, const void* from, int bytes,
                                 SharedAddress barrier) {
  asm volatile(
      "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

__device__ inline void prefetch_to_l2_if(bool condition, std::uintptr_t address) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0];}" ::"l"(address),
               "r"(int{condition}));
}

__device__ inline void load_cached_if(bool condition, std::uintptr_t from, Words& w) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(w.at[0]), "+r"(w.at[1]), "+r"(w.at[2]), "+r"(w.at[3])
               : "l"(from), "r"(int{condition})
               : "memory");
}

/// Loads 2 or 4 bytes into the low end of a word.
template <int Bytes>
__device__ void load_global_if(bool condition, std::uintptr_t from, std::uint32_t& word) {
  if constexpr (Bytes == 2) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u16 %0, [%1];}"
                 : "+r"(word)
                 : "l"(from), "r"(int{condition})
                 : "memory");
  } else {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1];}"
                 : "+r"(word)
                 : "l"(from), "r"(int{condition})
                 : "memory");
  }
}

template <int Bytes>
__device__ void store_global_if(bool condition, std::uintptr_t to, std::uint32_t word) {
  if constexpr (Bytes == 2) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.cs.u16 [%0], %1;}" ::"l"(to),
                 "r"(word), "r"(int{condition})
                 : "memory");
  } else {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.cs.b32 [%0], %1;}" ::"l"(to),
                 "r"(word), "r"(int{condition})
                 : "memory");
  }
}

// These stream: they leave the L2 cache to data that is still to be read.

__device__ inline Words load_streaming(const void* from) {
  const uint4 words = __ldcs(static_cast<const uint4*>(from));
  return {{words.x, words.y, words.z, words.w}};
}

__device__ inline void load_global_if(bool condition, std::uintptr_t from, Words& w) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(w.at[0]), "+r"(w.at[1]), "+r"(w.at[2]), "+r"(w.at[3])
      : "l"(from), "r"(int{condition})
      : "memory");
}

__device__ inline void store_global_if(bool condition, std::uintptr_t to, const Words& w) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(
          to),
      "r"(w.at[0]), "r"(w.at[1]), "r"(w.at[2]), "r"(w.at[3]), "r"(int{condition})
      : "memory");
}

/// Loads 2 or 4 bytes into the low end of a word.
template <int Bytes>
__device__ std::uint32_t load_shared(SharedAddress from) {
  std::uint32_t value;
  if constexpr (Bytes == 2) {
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(from) : "memory");
  } else {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(from) : "memory");
  }
  return value;
}

template <int Bytes>
__device__ void load_shared_if(bool condition, SharedAddress from, std::uint32_t& word) {
  if constexpr (Bytes == 2) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.shared.u16 %0, [%1];}"
                 : "+r"(word)
                 : "r"(from), "r"(int{condition})
                 : "memory");
  } else {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.shared.b32 %0, [%1];}"
                 : "+r"(word)
                 : "r"(from), "r"(int{condition})
                 : "memory");
  }
}

template <int Bytes>
__device__ void store_shared(SharedAddress to, std::uint32_t value) {
  if constexpr (Bytes == 2) {
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(to), "r"(value) : "memory");
  } else {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(value) : "memory");
  }
}

__device__ inline uint2 load_shared_pair(SharedAddress from) {
  uint2 pair;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(pair.x), "=r"(pair.y)
               : "r"(from)
               : "memory");
  return pair;
}

__device__ inline void store_shared_pair(SharedAddress to, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(first), "f"(second) : "memory");
}

__device__ inline Words load_shared_chunk(SharedAddress from) {
  Words w;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
               : "r"(from)
               : "memory");
  return w;
}

__device__ inline void store_shared_chunk(SharedAddress to, const Words& w) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(w.at[0]), "r"(w.at[1]),
               "r"(w.at[2]), "r"(w.at[3])
               : "memory");
}

// Four 8 x 8 matrices of 16-bit elements. Lane 8 m + r gives the address of row r of matrix m.
// Word m of lane 4 r + q holds elements 2 q and 2 q + 1 of that row, or of column r if transposed.

template <bool Transposed>
__device__ Words load_matrices(SharedAddress row) {
  Words w;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
                 : "r"(row)
                 : "memory");
  }
  return w;
}

/// Hopper only.
template <bool Transposed>
__device__ void store_matrices(SharedAddress row, const Words& w) {
  if constexpr (Transposed) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
        "r"(w.at[0]), "r"(w.at[1]), "r"(w.at[2]), "r"(w.at[3])
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(w.at[0]), "r"(w.at[1]), "r"(w.at[2]), "r"(w.at[3])
                 : "memory");
  }
}

#if __CUDA_ARCH__ >= 900
inline constexpr bool has_store_matrices = true;
#else
inline constexpr bool has_store_matrices = false;
#endif

}  // namespace atrous::cuda::ptx
