#pragma once

#include "cpu/pass/evaluator.hpp"

namespace atrous::cpu {

void run_derivation(const StripKernels& kernels, const pass::Derivation& derivation,
                    const Context& context);

}  // namespace atrous::cpu
