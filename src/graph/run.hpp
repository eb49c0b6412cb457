#pragma once

#include "graph/plan.hpp"

namespace atrous::graph {

/// Checks everything, and then makes the plan's launches.
void run(const Plan& plan, const NetworkArgs& args, const Context& context);

}  // namespace atrous::graph
