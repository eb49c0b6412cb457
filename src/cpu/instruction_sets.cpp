#include "cpu/instruction_sets.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace atrous::cpu {

#ifdef __x86_64__
namespace {

// Older Clang's __builtin_cpu_supports does not know F16C.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

bool has_avx2() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

Microkernels avx512_with_extensions() {
  Microkernels micro = avx512_microkernels;
  if (__builtin_cpu_supports("avx512bf16")) micro.bf16 = &avx512_bf16_kernels;
  return micro;
}

}  // namespace
#endif

const Microkernels* find_microkernels(Backend backend) {
#ifdef __x86_64__
  // Asked once: in a virtual machine, cpuid takes microseconds.
  static const bool avx2 = has_avx2();
  static const bool avx512 = has_avx512();
  if (backend == Backend::cpu_avx2 && avx2) return &avx2_microkernels;
  if (backend == Backend::cpu_avx512 && avx512) {
    static const Microkernels micro = avx512_with_extensions();
    return &micro;
  }
#endif
  return backend == Backend::cpu_portable ? &portable_microkernels : nullptr;
}

}  // namespace atrous::cpu
