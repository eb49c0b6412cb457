#define ATROUS_ISA portable
#define ATROUS_VECTOR_BYTES 16
#include "cpu/simd/table.hpp"

constinit const atrous::cpu::Microkernels atrous::cpu::portable_microkernels = portable::table;
