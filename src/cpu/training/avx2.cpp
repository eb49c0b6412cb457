#define ATROUS_ISA avx2
#define ATROUS_VECTOR_BYTES 32
#include "cpu/training/lanes.hpp"

constinit const atrous::cpu::RowKernels atrous::cpu::avx2_row_kernels = avx2::row_kernels;
