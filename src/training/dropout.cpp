#include "training/dropout.hpp"

#include <utility>

#include "graph/refuse.hpp"
#include "graph/rewrites.hpp"

namespace atrous::training {
namespace {

using graph::refuse;
using StepKind = pass::Step::Kind;

class DropoutFuser {
 public:
  DropoutFuser(Program& program, const std::vector<bool>& masks)
      : program_(program),
        reads_(graph::drop_unused(program)),
        makers_(reads_.size()),
        is_mask_(reads_.size()) {
    for (const Operation& operation : program.operations) makers_[operation.result] = &operation;
    for (std::size_t i = 0; i < masks.size(); ++i) is_mask_[program.inputs[i]] = masks[i];
    for (const View& output : program.outputs) refuse_mask(output);
  }

  void rewrite(Operation& operation) {
    const Kind kind = kind_of(operation);
    if (kind == Kind::multiply && is_mask_[operand_of(operation).tensor]) return start(operation);
    operation.for_each_operand([&](View view) { refuse_mask(view); });
    if (kind == Kind::add && has_one_shape(operation) && !is_private(operation.x, Kind::drop)) {
      View operand = operand_of(operation);
      if (is_private(operand, Kind::drop)) std::swap(operand, operation.x);
      operation.pass.steps.front().operand = operand;
    }
    if (!is_private(operation.x, Kind::drop)) return;
    const StepKind last = makers_[operation.x.tensor]->pass.steps.back().settings.kind;
    const bool is_gain = kind == Kind::scale && step_of(operation).settings.offset == 0;
    const bool is_sum = kind == Kind::add && has_one_shape(operation);
    if ((last == StepKind::scale && (is_gain || is_sum)) ||
        (last != StepKind::activate && kind == Kind::rectify)) {
      take_maker(operation);
    }
  }

 private:
  static View operand_of(const Operation& operation) {
    return step_of(operation).operand.value_or(View{});
  }
  static bool has_one_shape(const Operation& operation) {
    return !step_of(operation).settings.is_stretched &&
           operand_of(operation).channels == operation.x.channels;
  }

  void refuse_mask(View view) const {
    if (is_mask_[view.tensor]) refuse("a mask can only be the second factor of a product");
  }

  /// Whether the view is all that an operation of this kind gives, for one reader.
  [[nodiscard]] bool is_private(View view, Kind kind) const {
    const Operation* const maker = makers_[view.tensor];
    return maker != nullptr && kind_of(*maker) == kind && reads_[view.tensor] == 1 &&
           program_.is_whole(view);
  }

  void start(Operation& operation) const {
    refuse_mask(operation.x);
    if (!has_one_shape(operation) || !program_.is_whole(operand_of(operation))) {
      refuse("a mask must have the shape of its product");
    }
    operation.pass.steps.push_back({{.kind = StepKind::scale}});
    if (is_private(operation.x, Kind::rectify)) take_maker(operation);
  }

  void take_maker(Operation& operation) const {
    const Operation& maker = *makers_[operation.x.tensor];
    std::vector<graph::Step>& steps = operation.pass.steps;
    steps.insert(steps.begin(), maker.pass.steps.begin(), maker.pass.steps.end());
    operation.x = maker.x;
  }

  const Program& program_;
  std::vector<int> reads_;
  std::vector<const Operation*> makers_;
  std::vector<bool> is_mask_;
};

}  // namespace

DropoutSteps::DropoutSteps(const Operation& operation) {
  for (const graph::Step& step : operation.pass.steps) {
    const StepKind kind = step.settings.kind;
    const bool is_first = &step == &step_of(operation);
    if (kind == StepKind::activate) (is_first ? mid : post) = step.settings.activation;
    if (kind == StepKind::multiply) mask = step.operand.value_or(View{});
    if (kind == StepKind::scale) gain *= step.settings.factor;
    if (kind == StepKind::add) addend = step.operand;
  }
}

void fuse_dropouts(Program& program, const std::vector<bool>& masks) {
  if (masks.size() != program.inputs.size())
    refuse("the goals must say of each input if it is a mask");
  DropoutFuser fuser(program, masks);
  for (Operation& operation : program.operations) fuser.rewrite(operation);
}

}  // namespace atrous::training
