// Runs of layers that take both directions as chains. The forward chains record their activations'
// gates, and the input's gradient is a network of transposed layers that replays them.
#pragma once

#include "graph/plan.hpp"
#include "training/program.hpp"

namespace atrous::training {

struct Plan;
struct Backward;
class Run;

/// A tensor of the training program, and the backward program's tensor for its gradient.
struct GradientOf {
  int tensor = 0;
  int gradient = 0;
};

/// Consecutive operations.
struct ChainedRun {
  int first = 0;
  int count = 0;
  /// Its program numbers tensors and layers as the training program does.
  std::shared_ptr<const graph::Plan> forward{};
  /// So do its layers. Its inputs are `given`, and its outputs are `found` and then `trained`.
  std::shared_ptr<const graph::Plan> backward{};
  std::vector<GradientOf> given{};    ///< Of the results that are read after the run.
  std::vector<GradientOf> found{};    ///< Terms for the tensors from before it.
  std::vector<GradientOf> trained{};  ///< Of the results whose layers' weights have gradients.

  // Offsets in the first saved block:
  std::size_t gates = 0;
  std::vector<std::size_t> transposed_weights{};  ///< In float32, for each layer.
};

// chained_plan.cpp
/// Those that a cost model finds faster than their layers alone. They take room in the first saved
/// block.
std::vector<ChainedRun> plan_chained_runs(Plan& plan, const std::vector<bool>& is_differentiated,
                                          const Context& context, const NetworkKernels& kernels);

// chained.cpp
/// The transposed weights, with the scale of each layer's norm.
void add_derivations(const Run& run, const ChainedRun& chained,
                     std::vector<pass::Derivation>& derivations);
void run_chained(Run& run, const ChainedRun& chained);
void differentiate_chained(Backward& backward, const ChainedRun& chained);

}  // namespace atrous::training
