// What a TrainingSchedule holds: what the forward pass saves for one shape, and where.
#pragma once

#include "atrous/training.hpp"
#include "graph/ranges.hpp"
#include "graph/weights.hpp"
#include "training/chained.hpp"
#include "training/jobs/segment.hpp"
#include "training/narrow_kernels.hpp"
#include "training/program.hpp"

namespace atrous::training {

using graph::Range;

struct Storage {
  enum class Home : std::uint8_t { workspace, input, output, saved };

  Home home = Home::workspace;
  std::size_t index = 0;  ///< Of the input, the output or the saved block.
  bool is_kept = false;   ///< The backward pass reads it.
  /// The backward pass makes it again from this operation's operand, which may be remade too.
  const Operation* remaker = nullptr;
};

/// What an operation saves besides tensors, as offsets in the first saved block.
struct Notes {
  std::optional<std::size_t> mid_signs{};  ///< Also those of a lone leaky ReLU.
  std::optional<std::size_t> post_signs{};
  std::optional<std::size_t> kept{};       ///< A dropout's mask, as signs.
  std::optional<std::size_t> mid_input{};  ///< For the rescale rule, in place of the signs.
  std::optional<std::size_t> table{};  ///< A norm's, a measure's, or a filter's reversed weights.
  bool is_narrow = false;    ///< The narrow kernels run this layer, and its table is theirs.
  bool is_measured = false;  ///< This layer should leave the sums that a norm wants of its result.
};

struct Plan {
  Plan(std::shared_ptr<const Program> program, NetworkShape shape, TrainingGoals goals,
       const Context& context, const NetworkKernels& kernels);

  [[nodiscard]] bool rescales() const { return goals.references > 0; }
  /// Whether any of an operation's own gradients is a goal.
  [[nodiscard]] bool trains(const Operation& operation) const;
  /// Takes room in the first saved block, and returns its offset.
  std::size_t take_note(std::size_t bytes);
  /// The run that an operation belongs to, or null.
  [[nodiscard]] const ChainedRun* chained_run_of(int operation) const;
  [[nodiscard]] Extent extent(int64_t channels, int64_t length) const {
    return {shape.batch, channels, length, shape.type};
  }
  /// Of what is computed of an operation's result.
  [[nodiscard]] Extent extent_of(const Operation& operation) const {
    return extent(program->channels[operation.result], ranges.needed(operation.result).size());
  }
  [[nodiscard]] int64_t length_of(View view) const { return ranges.extent(view).size(); }

  /// The positions of its x that a layer reads, counted in that view.
  [[nodiscard]] Range read_by_layer(const Operation& operation) const;
  [[nodiscard]] Problem problem_of(const Operation& operation) const;

  std::shared_ptr<const Program> program;
  NetworkShape shape;
  TrainingGoals goals;
  Backend backend;
  const narrow::Kernels* narrow_kernels;  ///< May be null.
  graph::Ranges ranges;
  graph::SourceReading source_reading;
  std::vector<Storage> storage;  ///< Of each tensor.
  std::vector<Notes> notes;      ///< Of the operation that gives each tensor.
  /// The first block starts with the derived weights.
  std::vector<std::size_t> saved_bytes;
  std::vector<ChainedRun> chained_runs;
};

/// Between the rows of a tensor of our own. They start alike, so that kernels move whole chunks.
int64_t row_stride(const Extent& extent);
std::size_t bytes_of(const Extent& extent);
MutableSignal laid_out(void* data, const Extent& extent);

/// Whether a norm's statistics are those of whole channels.
constexpr bool has_channel_table(Statistics statistics) {
  return statistics != Statistics::group && statistics != Statistics::position;
}
/// Whether they are those of its input.
constexpr bool measures(Statistics statistics) {
  return statistics != Statistics::none && statistics != Statistics::running;
}

}  // namespace atrous::training
