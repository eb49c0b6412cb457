// From the caller's weights to those that a program's layers take.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "graph/program.hpp"

namespace atrous::graph {

/// There is a set for each node that has weights.
void check_weights(const Program& program, std::span<const LayerWeights> given);

/// The room that the derived weights take, at any length.
std::size_t derived_bytes(const Program& program, DataType type);

struct ProgramWeights {
  /// `memory` has `derived_bytes`, and is only pointed to.
  ProgramWeights(const Program& program, std::span<const LayerWeights> given, DataType type,
                 std::byte* memory);

  std::vector<LayerWeights> of_layers;
  std::vector<pass::Derivation> derivations;  ///< These fill the memory.
};

}  // namespace atrous::graph
