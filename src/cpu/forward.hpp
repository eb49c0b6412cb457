#pragma once

#include "atrous/atrous.hpp"
#include "pass.hpp"

namespace atrous::cpu {

struct Microkernels;

/// Serves any source, and `batch_moments`.
std::size_t forward_workspace_bytes(const Microkernels& micro, const Problem& problem);
/// With the weight and bias that `source` would make, in place of those in `args`.
void forward(const Microkernels& micro, const Problem& problem, const ForwardArgs& args,
             const pass::Derivation& source, const Context& context);

}  // namespace atrous::cpu
