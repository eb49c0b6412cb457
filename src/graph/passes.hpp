// Gives a plan's passes their sizes and pointers.
#pragma once

#include <cstddef>

#include "graph/plan.hpp"

namespace atrous::graph {

/// Of an operation that measures, without its pointers and steps.
pass::Measure measure_of(const Plan& plan, const Operation& operation);

void run_pass(const Plan& plan, const Operation& operation, const NetworkArgs& args,
              std::byte* arena, const Context& context);

void copy_output(const Plan& plan, std::size_t output, const NetworkArgs& args, std::byte* arena,
                 const Context& context);

}  // namespace atrous::graph
