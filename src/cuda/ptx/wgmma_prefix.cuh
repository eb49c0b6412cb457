// wgmma in fp16 on the first columns of one set of accumulators, in groups of 32.
#pragma once

#include "cuda/ptx/wgmma.cuh"

namespace atrous::cuda::ptx {

// clang-format off
#define ATROUS_NAMES_80 ATROUS_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define ATROUS_BIND_80(i) ATROUS_BIND_64(i), ATROUS_BIND_16((i) + 64)

#define ATROUS_WGMMA_PREFIX(N, COUNT, OPERANDS, ADDS)                                       \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " ADDS ", 0;"                                 \
               "wgmma.mma_async.sync.aligned.m64" N "k16.f32.f16.f16 {" ATROUS_NAMES_##COUNT \
               "}, " OPERANDS ", p, 1, 1, 0, 0;}"                                           \
               : ATROUS_BIND_##COUNT(0) : "l"(a), "l"(b), "r"(int{adds}))
// clang-format on

/// d = a * b, plus d if `adds`, asynchronously.
template <int Groups>
__device__ void wgmma_prefix(float (&d)[96], std::uint64_t a, std::uint64_t b, bool adds) {
  static_assert(Groups >= 2 && Groups <= 6);
  if constexpr (Groups == 2) ATROUS_WGMMA_PREFIX("n64", 32, "%32, %33", "%34");
  if constexpr (Groups == 3) ATROUS_WGMMA_PREFIX("n96", 48, "%48, %49", "%50");
  if constexpr (Groups == 4) ATROUS_WGMMA_PREFIX("n128", 64, "%64, %65", "%66");
  if constexpr (Groups == 5) ATROUS_WGMMA_PREFIX("n160", 80, "%80, %81", "%82");
  if constexpr (Groups == 6) ATROUS_WGMMA_PREFIX("n192", 96, "%96, %97", "%98");
}

}  // namespace atrous::cuda::ptx
