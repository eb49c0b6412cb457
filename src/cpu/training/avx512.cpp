#define ATROUS_ISA avx512
#define ATROUS_VECTOR_BYTES 64
#include "cpu/training/lanes.hpp"

constinit const atrous::cpu::RowKernels atrous::cpu::avx512_row_kernels = avx512::row_kernels;
