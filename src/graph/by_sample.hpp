// The CPU's chain: a thread takes one sample through the whole network, in its own cache.
#pragma once

#include <memory>

#include "graph/plan.hpp"

namespace atrous::graph {

/// The plan for each of a CPU plan's samples. Null if the batch runs faster layer by layer.
std::unique_ptr<const Plan> plan_one_sample(const Plan& batch, const Context& context);

}  // namespace atrous::graph
