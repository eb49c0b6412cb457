#include "graph/rewrites.hpp"

#include <algorithm>
#include <functional>
#include <utility>

#include "graph/rewriter.hpp"

namespace atrous::graph {
namespace {

using StepKind = pass::Step::Kind;

class PassFuser : public Rewriter {
 public:
  PassFuser(Program& program, PositionNorms norms)
      : Rewriter(program),
        norms_(norms),
        only_passes_read_(find_read_only_by(std::not_fn(is_closed))) {}

  void rewrite(Operation& operation) {
    const auto* const map = operation.ending<Pass::Map>();
    if (is_closed(operation) || (map != nullptr && map->merges())) return;
    if (!take_maker(operation) && commutes(operation)) {
      commute(operation);
      take_maker(operation);
    }
    take_operand_activation(operation);
  }

 private:
  /// Whether it belongs to a layer's launch.
  static bool is_closed(const Operation& operation) {
    return operation.layer || operation.ending<Pass::Wide>() != nullptr || operation.joins_previous;
  }

  static bool append(std::vector<Step>& steps, const std::vector<Step>& more) {
    steps.insert(steps.end(), more.begin(), more.end());
    return steps.size() <= pass::max_steps;
  }

  /// Makes a map give only `part` of its result, if its steps allow that.
  bool narrow(Operation& operation, View part) const {
    const bool has_all_channels = program_.has_all_channels(part);
    const int64_t channels = program_.channels[part.tensor];
    for (Step& step : operation.pass.steps) {
      if ((step.weights && !has_all_channels) || (step.moments && !program_.is_whole(part))) {
        return false;
      }
      if (!step.operand) continue;
      if (!step.settings.is_stretched) step.operand = cropped(*step.operand, part.left, part.right);
      if (step.operand->channels == channels) {
        step.operand = channels_of(*step.operand, part.first_channel, part.channels);
      }
    }
    auto& map = std::get<Pass::Map>(operation.pass.end);
    if (map.merges()) {
      map.merge.first += part.left;
    } else {
      operation.x = within(operation.x, part);
    }
    return has_all_channels || !map.merges();
  }

  /// Steps that read nothing but x are cheaper to repeat for each reader than to store.
  [[nodiscard]] bool is_worth_inlining(const Operation& maker, View view) const {
    const auto has_operand = [](const Step& step) { return step.operand.has_value(); };
    return is_read_once(view) || (only_passes_read_[view.tensor] && maker.is_pointwise() &&
                                  std::ranges::none_of(maker.pass.steps, has_operand));
  }

  [[nodiscard]] std::optional<Operation> fused_with(Operation maker,
                                                    const Operation& reader) const {
    if (auto* const filter = std::get_if<Pass::Filter>(&maker.pass.end)) {
      const bool fits = reader.is_pointwise() && program_.is_whole(reader.x) &&
                        append(filter->after, reader.pass.steps);
      return fits ? std::optional(maker) : std::nullopt;
    }
    const auto* const map = maker.ending<Pass::Map>();
    if (map == nullptr) return std::nullopt;
    if (map->spreads()) return spread_padded(maker, reader);
    if (map->merges() && !reader.is_pointwise()) return std::nullopt;
    if (!narrow(maker, reader.x) || !append(maker.pass.steps, reader.pass.steps))
      return std::nullopt;
    if (!map->merges()) maker.pass.end = reader.pass.end;
    return maker;
  }

  /// A pad, and then the spread of a strided layer.
  [[nodiscard]] std::optional<Operation> spread_padded(Operation pad,
                                                       const Operation& reader) const {
    auto& map = std::get<Pass::Map>(pad.pass.end);
    const auto* const next = reader.ending<Pass::Map>();
    if (next == nullptr || next->spread.stride == 1 || map.spread.stride > 1 ||
        !program_.is_whole(reader.x) ||
        (next->pads && map.spread.padding != pass::Padding::zeros)) {
      return std::nullopt;
    }
    pass::Spread spread = next->spread;
    spread.padding = map.spread.padding;
    spread.first += map.spread.first;
    map.spread = spread;
    return pad;
  }

  bool take_maker(Operation& operation) {
    const Operation* const maker = maker_of(operation.x);
    if (maker == nullptr || is_closed(*maker) || !is_worth_inlining(*maker, operation.x))
      return false;
    if (norms_ == PositionNorms::apart && maker->pass.has_position_norm()) return false;
    std::optional<Operation> fused = fused_with(*maker, operation);
    if (fused) replace(operation, std::move(*fused));
    return fused.has_value();
  }

  /// As in a gate, whose two halves have an activation each.
  void take_operand_activation(Operation& operation) {
    if (!operation.is_pointwise() || operation.pass.steps.empty()) return;
    Operation gated = operation;
    Step& last = gated.pass.steps.back();
    if (!last.operand || !last.settings.activation.is_identity()) return;
    const Operation* const maker = maker_of(*last.operand);
    const Step* const step = lone_step(maker);
    if (step == nullptr || step->settings.kind != StepKind::activate || step->weights ||
        is_closed(*maker)) {
      return;
    }
    last.settings.activation = step->settings.activation;
    last.operand = within(maker->x, *last.operand);
    replace(operation, gated);
  }

  PositionNorms norms_;
  std::vector<bool> only_passes_read_;
};

}  // namespace

std::vector<int> drop_unused(Program& program) {
  std::vector<int> reads(program.channels.size());
  for (const View& output : program.outputs) ++reads[output.tensor];
  std::for_each(program.operations.rbegin(), program.operations.rend(), [&](const Operation& op) {
    if (reads[op.result] > 0) op.for_each_operand([&](View view) { ++reads[view.tensor]; });
  });
  std::erase_if(program.operations, [&](const Operation& op) { return reads[op.result] == 0; });
  return reads;
}

std::vector<int> find_last_readers(const Program& program) {
  std::vector<int> last(program.channels.size());
  const int count = static_cast<int>(program.operations.size());
  for (int i = 0; i < count; ++i) {
    program.operations[i].for_each_operand([&](View view) { last[view.tensor] = i; });
  }
  for (const View& output : program.outputs) last[output.tensor] = count;
  return last;
}

void fuse_passes(Program& program, PositionNorms norms) {
  PassFuser fuser(program, norms);
  for (Operation& operation : program.operations) fuser.rewrite(operation);
  drop_unused(program);
}

}  // namespace atrous::graph
