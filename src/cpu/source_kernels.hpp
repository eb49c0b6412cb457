#pragma once

#include <memory>

#include "kernels.hpp"
#include "pass.hpp"

// The CPU can do without most derived weights. On a few hundred positions, making them would take
// as long as using them.
namespace atrous::cpu {

/// For a layer that gives this many positions in all. Looks at none of the derivation's arrays.
bool should_read_source(const pass::Derivation& derivation, std::int64_t positions);

/// Kernels for the layer that `derivation` would make. They take its arrays in place of a call's
/// weight and bias, and give the gradients of those arrays, for which it must have no norm. The
/// forward pass needs no more workspace than that layer's.
std::unique_ptr<const Kernels> source_kernels(Backend backend, const pass::Derivation& derivation);

}  // namespace atrous::cpu
