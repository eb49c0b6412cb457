// What both passes share: memory, the tensors' places, and launches.
#pragma once

#include <map>

#include "graph/arena.hpp"
#include "graph/weights.hpp"
#include "kernels.hpp"
#include "pass_kernels.hpp"
#include "training/jobs.hpp"
#include "training/packing.hpp"
#include "training/plan.hpp"

namespace atrous::training {

/// Part of the workspace, which is free again when its last holder lets go.
using Block = std::shared_ptr<void>;

struct Buffer {
  MutableSignal signal{};
  Block block{};  ///< Null for the caller's memory.
};

/// What a run learns by going through a pass without launching anything.
struct Rehearsal {
  std::size_t arena_bytes = 0;
  WeightPacker packer{};

  /// The packed weights follow the arena.
  [[nodiscard]] std::size_t workspace_bytes() const { return arena_bytes + packer.bytes(); }
};

class Run {
 public:
  /// Without a rehearsal of the same pass, this is one.
  Run(const Plan& plan, const TrainingArgs& args, const Context& context,
      std::optional<Rehearsal> rehearsed = {});
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  [[nodiscard]] Rehearsal end_rehearsal() { return {arena_.size(), std::move(rehearsal_.packer)}; }

  /// Comes after the derived weights, and before all layers.
  void pack_weights();
  /// A layer's packed weights, or null if it packs for itself. `linked` may be null.
  template <class Args>
  const void* packed_for(const LinkedKernels* linked, const Problem& problem, const Args& own) {
    const auto packing = linked == nullptr ? std::nullopt : linked->packing(problem, own, context);
    if (packing && !is_real_) rehearsal_.packer.add(*linked, *packing);
    return packing && is_real_ ? rehearsal_.packer.next(*packing) : nullptr;
  }

  Block take_bytes(std::size_t bytes);
  Buffer take(const Extent& extent);

  /// Finds room for an operation's result, if it lives in the workspace.
  void house(const Operation& operation);
  void release(int tensor) {
    tensors_[tensor].buffer.block.reset();
    tensors_[tensor].sums.reset();
  }
  /// Room for the sums that a layer leaves for the norms that read its result.
  MeasuredSums measure(int tensor, int64_t channels, int parts);
  /// Empty unless they are of just this view.
  [[nodiscard]] MeasuredSums sums_of(View view) const;
  /// Adds a tensor's saved block, if it has one, to the memory that `take` hands out.
  void recycle(int tensor);
  [[nodiscard]] bool is_in_workspace(int tensor) const {
    return tensors_[tensor].buffer.block != nullptr;
  }

  /// A view from its position `first` on. Nothing writes to an input.
  [[nodiscard]] MutableSignal signal(View view, int64_t first = 0) const;
  /// What is computed of an operation's result.
  [[nodiscard]] MutableSignal result_of(const Operation& operation) const;
  /// An operand of a pointwise operation, at the positions of that.
  [[nodiscard]] Signal operand_of(const Operation& operation, View view) const;
  /// Adds or multiplies by such an operand, which it may repeat.
  [[nodiscard]] pass::Step combination(const Operation& operation) const;
  [[nodiscard]] MutableSignal moved(MutableSignal signal, int64_t channels,
                                    int64_t positions) const;

  /// Null for a note that is not saved.
  template <class T>
  [[nodiscard]] T* note(std::optional<std::size_t> offset) const {
    return offset ? reinterpret_cast<T*>(static_cast<std::byte*>(args.saved[0]) + *offset)
                  : nullptr;
  }

  [[nodiscard]] pass::Values values(Signal x, int64_t channels, int64_t length) const {
    return {plan.shape.batch, channels, length, plan.shape.type, x};
  }

  /// Calls action(context) in a real run, with a workspace of this size.
  template <class Action>
  void launch(std::size_t workspace_bytes, const Action& action) {
    const Block scratch = workspace_bytes == 0 ? nullptr : take_bytes(workspace_bytes);
    inner_.workspace = scratch.get();
    inner_.workspace_bytes = workspace_bytes;
    if (is_real_) action(inner_);
  }
  void launch(const RowJob& job);
  void launch(const ItemJob& job);
  void launch(const pass::Map& map);
  void launch(const pass::Filter& filter);

  const Plan& plan;
  const Program& program;
  const TrainingArgs& args;
  const Context& context;
  const graph::ProgramWeights weights;
  const Kernels& kernels;
  const PassKernels& passes;
  const JobRunner& jobs;

 private:
  struct Tensor {
    Buffer buffer;
    int64_t first = 0;  ///< The position at which it starts.
    Block sums;
    int parts = 0;
  };

  bool is_real_;
  Rehearsal rehearsal_;
  Context inner_;
  std::byte* workspace_;
  graph::Arena arena_;
  std::multimap<std::size_t, void*> spare_blocks_;  // By their size.
  std::vector<Tensor> tensors_;
};

constexpr bool is_present(Array array) { return array.data != nullptr; }

constexpr bool has_any(const LayerGradients& gradients) {
  const auto& [weight, bias, gamma, beta] = gradients;
  return is_present(weight) || is_present(bias) || is_present(gamma) || is_present(beta);
}

void run_forward(Run& run);
/// Makes a tensor again if the plan says so, and it is not there yet.
void remake(Run& run, View view);
void run_backward(Run& run, const GradientArgs& gradients);

}  // namespace atrous::training
