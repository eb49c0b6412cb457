#pragma once

#include <utility>
#include <vector>

#include "graph/rewrites.hpp"

namespace atrous::graph {

/// Walks the operations in order. A rewrite changes the operation at hand, and leaves those that
/// it took over for `drop_unused`.
class Rewriter {
 public:
  explicit Rewriter(Program& program)
      : program_(program), reads_(drop_unused(program)), makers_(reads_.size()) {
    for (Operation& operation : program.operations) makers_[operation.result] = &operation;
  }

 protected:
  [[nodiscard]] const Operation* maker_of(View view) const { return makers_[view.tensor]; }
  [[nodiscard]] bool is_read_once(View view) const { return reads_[view.tensor] == 1; }

  /// The operation that gives this view and nothing else, for one reader.
  [[nodiscard]] const Operation* private_maker_of(View view) const {
    return is_read_once(view) && program_.is_whole(view) ? maker_of(view) : nullptr;
  }

  /// For each tensor, whether it is only ever the x of operations that `accepts` names.
  template <class Accepts>
  [[nodiscard]] std::vector<bool> find_read_only_by(const Accepts& accepts) const {
    std::vector<bool> is_theirs(program_.channels.size(), true);
    for (const Operation& operation : program_.operations) {
      operation.for_each_operand([&](const View& view) {
        if (!accepts(operation) || &view != &operation.x) is_theirs[view.tensor] = false;
      });
    }
    for (const View& output : program_.outputs) is_theirs[output.tensor] = false;
    return is_theirs;
  }

  /// The step of a pass that does nothing else.
  static const Step* lone_step(const Operation* operation) {
    const bool is_lone =
        operation != nullptr && operation->is_pointwise() && operation->pass.steps.size() == 1;
    return is_lone ? &operation->pass.steps.front() : nullptr;
  }

  /// Whether an operation's x and its step's operand can change places.
  static bool commutes(const Operation& operation) {
    const Step* const step = lone_step(&operation);
    return step != nullptr && step->operand && step->operand->channels == operation.x.channels &&
           !step->settings.is_stretched && step->settings.activation.is_identity();
  }
  static void commute(Operation& operation) {
    std::optional<View>& operand = operation.pass.steps.front().operand;
    operand = std::exchange(operation.x, operand.value_or(operation.x));
  }

  /// Keeps the counts of reads true, also for what only the old operation read.
  void replace(Operation& operation, Operation replacement) {
    replacement.result = operation.result;
    replacement.for_each_operand([&](View view) { ++reads_[view.tensor]; });
    std::vector<Operation> retired{std::exchange(operation, std::move(replacement))};
    while (!retired.empty()) {
      const Operation last = std::move(retired.back());
      retired.pop_back();
      last.for_each_operand([&](View view) {
        if (--reads_[view.tensor] == 0 && maker_of(view) != nullptr) {
          retired.push_back(*maker_of(view));
        }
      });
    }
  }

  Program& program_;

 private:
  std::vector<int> reads_;
  std::vector<const Operation*> makers_;
};

}  // namespace atrous::graph
