#define ATROUS_ISA portable
#define ATROUS_VECTOR_BYTES 16
#include "cpu/pass/vector_kernels.hpp"

constinit const atrous::cpu::StripKernels atrous::cpu::portable_strip_kernels =
    portable::strip_kernels;
