// From the caller's weights to those that a program's layers take.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "atrous/context.hpp"
#include "graph/program.hpp"

namespace atrous::graph {

/// There is a set for each node that has weights.
void check_weights(const Program& program, std::span<const LayerWeights> given);

/// The CPU's layer kernel can read most sources as they are, which suits weights that are used
/// once.
enum class Deriving : bool { always, unless_cpu_can_read };

constexpr Deriving deriving_on(Device device, bool has_chains) {
  return device == Device::cpu && !has_chains ? Deriving::unless_cpu_can_read : Deriving::always;
}

/// The room that the derived weights take, at any length.
std::size_t derived_bytes(const Program& program, DataType type,
                          Deriving deriving = Deriving::always);

struct ProgramWeights {
  /// `memory` has `derived_bytes`, and is only pointed to.
  ProgramWeights(const Program& program, std::span<const LayerWeights> given, DataType type,
                 std::byte* memory, Deriving deriving = Deriving::always);

  std::vector<LayerWeights> of_layers;
  std::vector<pass::Derivation> derivations;  ///< These fill the memory.
  /// For each layer, the derivation that is left to its kernel.
  std::vector<std::optional<pass::Derivation>> unmade;
};

}  // namespace atrous::graph
