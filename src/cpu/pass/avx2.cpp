#define ATROUS_ISA avx2
#define ATROUS_VECTOR_BYTES 32
#include "cpu/pass/vector_kernels.hpp"

constinit const atrous::cpu::StripKernels atrous::cpu::avx2_strip_kernels = avx2::strip_kernels;
