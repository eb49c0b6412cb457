#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "atrous/atrous.hpp"
#include "atrous/network.hpp"

// The forward and the backward pass of a whole graph, each in one call.
namespace atrous {

/// What a forward pass prepares for.
struct TrainingGoals {
  std::vector<bool> inputs{};   ///< Whether each input's gradient may be asked for.
  std::vector<bool> weights{};  ///< The same for each node that has weights.
  /// Saves the layers' weights in the signals' type, so that they may change between the passes.
  bool copies_weights = false;
  /// If not 0, the backward pass gives DeepLIFT's multipliers by the rescale rule. The batch holds
  /// this many references for each sample in turn, and then the samples. Gradients have the batch
  /// of the references. Weights have none, and all steps but activations must be linear.
  std::int64_t references = 0;
  /// Empty, or whether each input is a dropout's mask, whose elements are bytes of 0 or 1. It can
  /// only be the second factor of a product of its own shape, and has no gradient.
  std::vector<bool> masks{};

  bool operator==(const TrainingGoals&) const = default;
};

/// What a norm with batch statistics updates, as in ForwardArgs. Each part is optional.
struct NormUpdate {
  MutableArray running_mean{};
  MutableArray running_var{};
  std::int64_t* batches_tracked = nullptr;
  std::optional<double> momentum = 0.1;  ///< Empty: the average over `batches_tracked`.
};

/// A mask that the forward pass draws as it goes, so that its input may be absent. Its values, in
/// their dense order, are dealt out in turn to streams of Philox4x32-10, as to the threads of
/// PyTorch's GPU kernel. It has fewer than 2^31 values.
struct MaskDraw {
  std::size_t input = 0;
  std::uint64_t seed = 0;
  std::uint64_t first_counter = 0;  ///< Of each stream.
  int streams = 1;
  bool deals_eight = false;         ///< A stream's turn is 8 values, or else 4.
  std::uint32_t first_dropped = 0;  ///< Lower random words keep their value.
};

/// Both passes get the same.
struct TrainingArgs {
  NetworkArgs network{};
  /// The memory that goes from one pass to the other, in blocks aligned as a workspace.
  std::span<void* const> saved{};
  /// Empty, or one for each node that has weights. Only the forward pass looks at them.
  std::span<const NormUpdate> updates{};
  std::span<const MaskDraw> draws{};  ///< Only the forward pass looks at them.
};

struct LayerGradients {
  MutableArray weight{};
  MutableArray bias{};
  MutableArray gamma{};
  MutableArray beta{};
};

/// Each gradient is optional. An absent output's counts as zero. The others are overwritten, and
/// an absent one costs nothing.
struct GradientArgs {
  std::span<const Signal> outputs{};
  std::span<const MutableSignal> inputs{};
  std::span<const LayerGradients> weights{};
  /// Lets the pass work in saved blocks that it has done with. It then can't run again.
  bool uses_up_saved = false;
};

namespace training {
struct Plan;
}

/// A network's two passes for one shape and back end. It never changes, and is cheap to copy.
class TrainingSchedule {
 public:
  [[nodiscard]] std::vector<Schedule::OutputShape> output_shapes() const;
  [[nodiscard]] const std::vector<std::size_t>& saved_bytes() const;
  /// Whether the backward pass reads it. If not, it may change or be absent by then.
  [[nodiscard]] bool keeps_input(std::size_t input) const;
  [[nodiscard]] bool keeps_output(std::size_t output) const;

  /// The context's own workspace is ignored.
  [[nodiscard]] std::size_t forward_workspace_bytes(const TrainingArgs& args,
                                                    const Context& context) const;
  void forward(const TrainingArgs& args, const Context& context) const;

  [[nodiscard]] std::size_t backward_workspace_bytes(const TrainingArgs& args,
                                                     const GradientArgs& gradients,
                                                     const Context& context) const;
  void backward(const TrainingArgs& args, const GradientArgs& gradients,
                const Context& context) const;

 private:
  friend class TrainingNetwork;
  explicit TrainingSchedule(std::shared_ptr<const training::Plan> plan);

  std::shared_ptr<const training::Plan> plan_;
};

/// A checked graph, whose norms may use batch statistics. It never changes, and is cheap to copy.
class TrainingNetwork {
 public:
  explicit TrainingNetwork(const Graph& graph);

  /// Throws if the lengths do not fit the graph, or the batch is empty.
  [[nodiscard]] TrainingSchedule schedule(const NetworkShape& shape, const TrainingGoals& goals,
                                          const Context& context) const;

 private:
  std::shared_ptr<const graph::Program> program_;
  std::shared_ptr<const graph::Program> copying_program_;
};

// One layer with a `mid` activation. Its forward pass keeps a bit for each output, so that its
// backward pass need not repeat the convolution. The workspaces are those of the usual calls, and
// so is the rest if the signs are null.

std::size_t mid_signs_bytes(const Problem& problem);
void forward(const Problem& problem, const ForwardArgs& args, void* mid_signs,
             const Context& context);
void backward(const Problem& problem, const BackwardArgs& args, const void* mid_signs,
              const Context& context);

}  // namespace atrous
