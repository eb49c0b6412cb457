#define ATROUS_ISA avx2
#define ATROUS_VECTOR_BYTES 32
#include "cpu/simd/table.hpp"

constinit const atrous::cpu::Microkernels atrous::cpu::avx2_microkernels = avx2::table;
