// Each rewrite saves trips through memory, and leaves only operations that an output needs.
#pragma once

#include <vector>

#include "graph/program.hpp"

namespace atrous::graph {

/// Returns how often each tensor is read after that.
std::vector<int> drop_unused(Program& program);

std::vector<int> find_last_readers(const Program& program);

/// Whether a norm without statistics of its own goes into the weights of the layer before it.
enum class NormFolding : bool { off, on };

/// A layer takes over a BatchNorm that only it reads, with the leaky ReLU and zero pads between.
void take_input_norms(Program& program);

/// Layers take over the leaky ReLUs, zero pads and sums around them. Passes have one step at most.
/// `is_chained` tells which of the graph's layers also take ChainedSteps, and may be empty.
void fold_into_layers(Program& program, NormFolding norms,
                      const std::vector<bool>& is_chained = {});

/// A pass takes over the steps that make its values.
void fuse_passes(Program& program, PositionNorms norms = PositionNorms::fused);

}  // namespace atrous::graph
