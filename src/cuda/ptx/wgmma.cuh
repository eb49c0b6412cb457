// Hopper's warpgroup matrix instructions: 64 rows by 2 * Count columns, 32 bytes deep.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace atrous::cuda::ptx {

// Operands are unswizzled, and their rows are 16 bytes of the reduction axis. Eight rows are
// adjacent; `eight_rows_stride` leads to the next eight and `depth_stride` to the next 16 bytes.
// A 16-bit operand can have each of these 8 x 8 blocks transposed.

__device__ inline std::uint32_t matrix_start(std::uint32_t address, std::uint32_t depth_stride) {
  return (address >> 4) + (depth_stride << 12);
}
__device__ inline std::uint64_t matrix_descriptor(std::uint32_t start,
                                                  std::uint32_t eight_rows_stride) {
  return std::uint64_t{eight_rows_stride >> 4} << 32 | start;
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Pending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving uses of the accumulators across a wait.
template <int Count>
__device__ void pin(float (&d)[Count]) {
#pragma unroll
  for (float& value : d) asm volatile("" : "+f"(value)::"memory");
}

template <int Registers>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

// clang-format off
#define ATROUS_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define ATROUS_NAMES_32 ATROUS_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ATROUS_NAMES_48 ATROUS_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define ATROUS_NAMES_64 ATROUS_NAMES_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ATROUS_NAMES_96 ATROUS_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"

#define ATROUS_BIND_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define ATROUS_BIND_16(i) \
  ATROUS_BIND_4(i), ATROUS_BIND_4((i) + 4), ATROUS_BIND_4((i) + 8), ATROUS_BIND_4((i) + 12)
#define ATROUS_BIND_32(i) ATROUS_BIND_16(i), ATROUS_BIND_16((i) + 16)
#define ATROUS_BIND_48(i) ATROUS_BIND_32(i), ATROUS_BIND_16((i) + 32)
#define ATROUS_BIND_64(i) ATROUS_BIND_32(i), ATROUS_BIND_32((i) + 32)
#define ATROUS_BIND_96(i) ATROUS_BIND_64(i), ATROUS_BIND_32((i) + 64)

#define ATROUS_WGMMA(SHAPE, COUNT, OPERANDS, TRANSPOSES, ...)                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64" SHAPE " {" ATROUS_NAMES_##COUNT "}, "    \
               OPERANDS ", 1, 1, 1" TRANSPOSES ";"                                         \
               : ATROUS_BIND_##COUNT(0) : __VA_ARGS__)

#define ATROUS_WGMMA_OF_T(N, COUNT, OPERANDS, TRANSPOSES, ...)                             \
  if constexpr (std::is_same_v<T, float>) {                                                \
    ATROUS_WGMMA(N "k8.f32.tf32.tf32", COUNT, OPERANDS, "", __VA_ARGS__);                  \
  } else if constexpr (std::is_same_v<T, __half>) {                                        \
    ATROUS_WGMMA(N "k16.f32.f16.f16", COUNT, OPERANDS, TRANSPOSES, __VA_ARGS__);           \
  } else {                                                                                 \
    ATROUS_WGMMA(N "k16.f32.bf16.bf16", COUNT, OPERANDS, TRANSPOSES, __VA_ARGS__);         \
  }

#define ATROUS_WGMMA_SHARED_A(N, COUNT, OPERANDS)                                          \
  template <class T, bool TransposesA>                                                     \
  __device__ void wgmma(float (&d)[COUNT], std::uint64_t a, std::uint64_t b) {             \
    if constexpr (TransposesA) {                                                           \
      ATROUS_WGMMA_OF_T(N, COUNT, OPERANDS, ", 1, 0", "l"(a), "l"(b))                      \
    } else {                                                                               \
      ATROUS_WGMMA_OF_T(N, COUNT, OPERANDS, ", 0, 0", "l"(a), "l"(b))                      \
    }                                                                                      \
  }

#define ATROUS_WGMMA_REGISTER_A(N, COUNT, OPERANDS)                                        \
  template <class T>                                                                       \
  __device__ void wgmma(float (&d)[COUNT], const std::uint32_t (&a)[4], std::uint64_t b) { \
    ATROUS_WGMMA_OF_T(N, COUNT, OPERANDS, ", 0", "r"(a[0]), "r"(a[1]), "r"(a[2]),          \
                      "r"(a[3]), "l"(b))                                                   \
  }

// d += a * b, asynchronously.
ATROUS_WGMMA_SHARED_A("n64", 32, "%32, %33")
ATROUS_WGMMA_SHARED_A("n128", 64, "%64, %65")
ATROUS_WGMMA_SHARED_A("n192", 96, "%96, %97")
ATROUS_WGMMA_REGISTER_A("n32", 16, "{%16, %17, %18, %19}, %20")
ATROUS_WGMMA_REGISTER_A("n64", 32, "{%32, %33, %34, %35}, %36")
ATROUS_WGMMA_REGISTER_A("n96", 48, "{%48, %49, %50, %51}, %52")
ATROUS_WGMMA_REGISTER_A("n128", 64, "{%64, %65, %66, %67}, %68")
// clang-format on

/// The same for 96 columns of a 16-bit `T`, with B transposed.
template <class T>
__device__ void wgmma_transposing_b(float (&d)[48], std::uint64_t a, std::uint64_t b) {
  ATROUS_WGMMA_OF_T("n96", 48, "%48, %49", ", 0, 1", "l"(a), "l"(b))
}

}  // namespace atrous::cuda::ptx
