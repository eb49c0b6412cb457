#pragma once

#include "atrous/atrous.hpp"
#include "pass.hpp"

// The CPU's forward pass. It can also do without most derived weights: on a few hundred positions,
// making them would take as long as using them.
namespace atrous::cpu {

struct Microkernels;

/// Also covers `forward_from_source` and `batch_moments`.
std::size_t forward_workspace_bytes(const Microkernels& micro, const Problem& problem);
void forward(const Microkernels& micro, const Problem& problem, const ForwardArgs& args,
             const Context& context);

/// Looks at none of the derivation's arrays.
bool can_read_source(const pass::Derivation& derivation);
/// As `forward` with the weight and bias that `derivation` would make, in place of those in `args`.
void forward_from_source(const Problem& problem, const ForwardArgs& args,
                         const pass::Derivation& derivation, const Context& context);

}  // namespace atrous::cpu
