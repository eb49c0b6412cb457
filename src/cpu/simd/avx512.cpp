#define ATROUS_ISA avx512
#define ATROUS_VECTOR_BYTES 64
#include "cpu/simd/table.hpp"

constinit const atrous::cpu::Microkernels atrous::cpu::avx512_microkernels = avx512::table;
