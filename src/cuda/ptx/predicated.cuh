// Copies under a predicate rather than a branch.
#pragma once

#include <cstdint>

#include "cuda/ptx/memory.cuh"

namespace atrous::cuda::ptx {

/// One lane of the warp arrives at the barrier, whose phase then ends once the copy engine has
/// brought the bytes.
__device__ inline void arrive_and_copy(SharedAddress to, const void* from, int bytes,
                                       SharedAddress barrier) {
  asm volatile(
      "{.reg .pred p; elect.sync _|p, 0xffffffff;"
      "@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
      "@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];}" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

/// Loads 2 or 4 bytes into the low end of a word. It bypasses the L1 cache, so it sees what an
/// earlier kernel wrote even if this one has not waited for that.
template <int Bytes>
__device__ void load_bits_if(bool condition, std::uintptr_t from, std::uint32_t& word) {
  if constexpr (Bytes == 2) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.cg.u16 %0, [%1];}"
                 : "+r"(word)
                 : "l"(from), "r"(int{condition})
                 : "memory");
  } else {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.cg.b32 %0, [%1];}"
                 : "+r"(word)
                 : "l"(from), "r"(int{condition})
                 : "memory");
  }
}

/// The low end of a word.
__device__ inline void store_half_if(bool condition, std::uintptr_t to, std::uint32_t word) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.u16 [%0], %1;}" ::"l"(to),
               "r"(word), "r"(int{condition})
               : "memory");
}

/// Unlike `store_global_if`, this leaves the chunk in the L2 cache.
__device__ inline void store_chunk_if(bool condition, std::uintptr_t to, const Words& w) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
      "r"(w.at[0]), "r"(w.at[1]), "r"(w.at[2]), "r"(w.at[3]), "r"(int{condition})
      : "memory");
}

}  // namespace atrous::cuda::ptx
