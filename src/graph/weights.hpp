// From the caller's weights to those that a program's layers take.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "atrous/context.hpp"
#include "graph/program.hpp"
#include "kernels.hpp"

namespace atrous::graph {

/// There is a set for each node that has weights.
void check_weights(const Program& program, std::span<const LayerWeights> given);

/// The CPU's layer kernels can read most sources as they are, which suits weights that may change
/// from call to call.
enum class Deriving : std::uint8_t {
  always,
  unless_cpu_can_read,
  cast_if_cpu_can_read,  ///< It then reads a copy in the signals' type.
};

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

/// Those that take a layer's weights as `ProgramWeights` has them.
std::shared_ptr<const Kernels> kernels_for(const std::optional<pass::Derivation>& unmade,
                                           const Context& context);

}  // namespace atrous::graph
