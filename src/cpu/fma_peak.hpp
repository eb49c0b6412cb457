#pragma once

#include "atrous/context.hpp"

namespace atrous::cpu {

/// The FLOP/s of register-only multiply-adds in the context's instruction set, on all the threads
/// of its `parallel_for`. Takes about 50 ms.
double measure_fma_flops(const Context& context);

}  // namespace atrous::cpu
