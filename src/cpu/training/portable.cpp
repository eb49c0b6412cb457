#define ATROUS_ISA portable
#define ATROUS_VECTOR_BYTES 16
#include "cpu/training/lanes.hpp"

constinit const atrous::cpu::RowKernels atrous::cpu::portable_row_kernels = portable::row_kernels;
