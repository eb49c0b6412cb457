// From the caller's weights to those that a program's layers take.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "atrous/context.hpp"
#include "graph/program.hpp"
#include "graph/ranges.hpp"
#include "kernels.hpp"

namespace atrous::graph {

/// There is a set for each node that has weights.
void check_weights(const Program& program, std::span<const LayerWeights> given);

/// The CPU's layer kernels can read most sources as they are, which suits weights that may change
/// from call to call. By default, all weights are derived.
struct SourceReading {
  std::vector<bool> layers{};
  bool casts = false;  ///< They then read a copy in the signals' type.

  [[nodiscard]] bool has(int layer) const { return !layers.empty() && layers[layer]; }
};

/// For the CPU's layer kernels.
SourceReading choose_source_reading(const Program& program, const Ranges& ranges, int64_t batch,
                                    bool casts = false);

/// The room that the derived weights take.
std::size_t derived_bytes(const Program& program, DataType type, const SourceReading& reading = {});

struct ProgramWeights {
  /// `memory` has `derived_bytes`, and is only pointed to.
  ProgramWeights(const Program& program, std::span<const LayerWeights> given, DataType type,
                 std::byte* memory, const SourceReading& reading = {});

  std::vector<LayerWeights> of_layers;
  std::vector<pass::Derivation> derivations;  ///< These fill the memory.
  /// For each layer, the derivation that is left to its kernel.
  std::vector<std::optional<pass::Derivation>> unmade;
};

/// Those that take a layer's weights as `ProgramWeights` has them.
std::shared_ptr<const Kernels> kernels_for(const std::optional<pass::Derivation>& unmade,
                                           const Context& context);

}  // namespace atrous::graph
