#define ATROUS_ISA avx512
#define ATROUS_VECTOR_BYTES 64
#include "cpu/pass/vector_kernels.hpp"

constinit const atrous::cpu::StripKernels atrous::cpu::avx512_strip_kernels = avx512::strip_kernels;
