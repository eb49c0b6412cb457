#pragma once

#include <cstddef>

#include "cpu/pass/evaluator.hpp"

namespace atrous::cpu {

std::size_t measure_workspace_bytes(const pass::Measure& measure);
void run_measure(const StripKernels& kernels, const pass::Measure& measure, const Context& context);

}  // namespace atrous::cpu
