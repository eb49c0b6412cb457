#include "graph/rewrites.hpp"

#include <algorithm>
#include <utility>

namespace atrous::graph {
namespace {

using StepKind = pass::Step::Kind;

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

class LayerFolder : public Rewriter {
 public:
  LayerFolder(Program& program, NormFolding norms) : Rewriter(program), norms_(norms) {}

  void rewrite(Operation& operation) {
    if (operation.layer) {
      // An activation can stand on either side of a pad, as it keeps zeros.
      take_pad(operation);
      take_activation(operation);
      take_pad(operation);
    } else if (operation.ending<Pass::Filter>() != nullptr) {
      take_pad(operation);
    } else if (commutes(operation)) {
      // The later term goes first, as it has the shorter way to move.
      const Step& step = operation.pass.steps.front();
      if (operation.x.tensor < step.operand.value_or(operation.x).tensor) commute(operation);
      if (join_layer(operation)) return;
      commute(operation);
      join_layer(operation);
    } else if (lone_step(&operation) != nullptr) {
      join_layer(operation);
    }
  }

  void take_norm(Operation& operation) {
    if (!operation.layer || !follows_batch_norm(operation.x)) return;
    rewrite(operation);
    Layer& layer = program_.layers[*operation.layer];
    const Operation* const maker = private_maker_of(operation.x);
    if (!is_batch_norm(maker) || layer.norm != Norm::none) return;
    const Step& step = maker->pass.steps.front();
    layer.norm = step.moments ? Norm::batch : Norm::running;
    layer.eps = step.settings.eps;
    program_.sources[*operation.layer].input_norm = step.weights;
    Operation normalized = operation;
    normalized.x = maker->x;
    replace(operation, normalized);
  }

 private:
  static bool is_batch_norm(const Operation* operation) {
    const Step* const step = lone_step(operation);
    return step != nullptr && step->settings.kind == StepKind::normalize &&
           (step->settings.statistics == Statistics::running ||
            step->settings.statistics == Statistics::batch);
  }

  /// Through leaky ReLUs and pads alone.
  [[nodiscard]] bool follows_batch_norm(View view) const {
    for (const Operation* maker = maker_of(view); maker != nullptr; maker = maker_of(maker->x)) {
      if (is_batch_norm(maker)) return true;
      const auto* const map = maker->ending<Pass::Map>();
      const Step* const step = lone_step(maker);
      if (step != nullptr ? !is_leaky_relu(*step) : map == nullptr || !map->pads) break;
    }
    return false;
  }

  static bool is_leaky_relu(const Step& step) {
    return step.settings.kind == StepKind::activate &&
           step.settings.activation.kind == Activation::Kind::leaky_relu;
  }

  void take_pad(Operation& operation) {
    const Operation* const maker = maker_of(operation.x);
    const auto* const map = maker == nullptr ? nullptr : maker->ending<Pass::Map>();
    if (map == nullptr || !map->pads || map->spread.stride > 1 ||
        map->spread.padding != pass::Padding::zeros || !program_.is_whole(operation.x)) {
      return;
    }
    Operation padded = operation;
    Layer& layer = operation.layer ? program_.layers[*operation.layer]
                                   : std::get<Pass::Filter>(padded.pass.end).layer;
    if (layer.norm != Norm::none) return;
    layer.pad_left -= map->spread.first;
    layer.pad_right += map->pad_right;
    padded.x = maker->x;
    replace(operation, padded);
  }

  void take_activation(Operation& operation) {
    Layer& layer = program_.layers[operation.layer.value_or(0)];
    const Operation* const maker = maker_of(operation.x);
    const Step* const step = lone_step(maker);
    if (step == nullptr || !is_leaky_relu(*step) || layer.norm != Norm::none ||
        !layer.pre.is_identity()) {
      return;
    }
    layer.pre = step->settings.activation;
    Operation activated = operation;
    activated.x = within(maker->x, operation.x);
    replace(operation, activated);
  }

  /// A layer that only this step reads takes the step's place.
  bool join_layer(Operation& operation) {
    const Operation* const maker = private_maker_of(operation.x);
    if (maker == nullptr || !maker->layer) return false;
    Layer& layer = program_.layers[*maker->layer];
    if (!layer.post.is_identity()) return false;

    const Step& step = operation.pass.steps.front();
    Operation joined = *maker;
    if (is_leaky_relu(step)) {
      const bool is_mid = !maker->addend && layer.mid.is_identity();
      (is_mid ? layer.mid : layer.post) = step.settings.activation;
    } else if (step.settings.kind == StepKind::add && commutes(operation) && !maker->addend) {
      joined.addend = step.operand;
    } else if (!fold_norm(*maker, step)) {
      return false;
    }
    replace(operation, joined);
    return true;
  }

  bool fold_norm(const Operation& operation, const Step& step) {
    if (norms_ == NormFolding::off || step.settings.kind != StepKind::normalize || step.moments) {
      return false;
    }
    std::vector<int> layers{operation.layer.value_or(0)};
    if (!program_.layers[layers[0]].mid.is_identity() || program_.sources[layers[0]].norm) {
      return false;
    }
    if (operation.addend) {
      const Operation* const first = maker_of(*operation.addend);
      if (first == nullptr || !first->layer || !program_.sources[*first->layer].is_partial) {
        return false;
      }
      layers.push_back(*first->layer);
    }
    for (const int layer : layers) {
      LayerSource& source = program_.sources[layer];
      pass::Derivation derivation =
          source.derivation.value_or(derivation_of(program_.layers[layer]));
      derivation.eps = step.settings.eps;
      source.derivation = derivation;
      source.norm = step.weights;
    }
    return true;
  }

  NormFolding norms_;
};

class PassFuser : public Rewriter {
 public:
  PassFuser(Program& program, PositionNorms norms)
      : Rewriter(program), norms_(norms), only_passes_read_(program.channels.size(), true) {
    for (const Operation& operation : program.operations) {
      operation.for_each_operand([&](const View& view) {
        if (is_closed(operation) || &view != &operation.x) only_passes_read_[view.tensor] = false;
      });
    }
    for (const View& output : program.outputs) only_passes_read_[output.tensor] = false;
  }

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
  std::vector<bool> only_passes_read_;  // And only as their x.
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

void take_input_norms(Program& program) {
  LayerFolder folder(program, NormFolding::off);
  for (Operation& operation : program.operations) folder.take_norm(operation);
  drop_unused(program);
}

void fold_into_layers(Program& program, NormFolding norms) {
  LayerFolder folder(program, norms);
  for (Operation& operation : program.operations) folder.rewrite(operation);
  drop_unused(program);
}

void fuse_passes(Program& program, PositionNorms norms) {
  PassFuser fuser(program, norms);
  for (Operation& operation : program.operations) fuser.rewrite(operation);
  drop_unused(program);
}

}  // namespace atrous::graph
