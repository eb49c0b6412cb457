// A graph's programs for Hopper, in which the wide kernel runs the layers that suit it.
#pragma once

#include <memory>
#include <span>

#include "graph/program.hpp"

namespace atrous::graph {

/// Of a checked graph. Null if no layer suits the kernel.
std::shared_ptr<const Program> make_wide_program(const Graph& graph,
                                                 std::span<const int64_t> node_lengths);

/// The same, but narrow layers that can be chained with a neighbour take the steps around them.
/// Null if none takes any.
std::shared_ptr<const Program> make_chained_program(const Graph& graph,
                                                    std::span<const int64_t> node_lengths);

/// Whether the kernel's 32-bit positions and tiles are enough for a call.
bool fits_wide_kernel(const Program& program, const NetworkShape& shape);

/// For each operation of a launch, the one whose result it takes from the kept registers, or -1.
/// Empty if that needs two results to be kept at once.
std::vector<int> find_recalls(std::span<const Operation> launch);

}  // namespace atrous::graph
