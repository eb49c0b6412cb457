// The rewrites in which a layer takes over what stands around it.
#include <algorithm>
#include <utility>

#include "graph/rewriter.hpp"

namespace atrous::graph {
namespace {

using StepKind = pass::Step::Kind;

class LayerFolder : public Rewriter {
 public:
  LayerFolder(Program& program, NormFolding norms, std::vector<bool> is_chained = {})
      : Rewriter(program),
        norms_(norms),
        is_chained_(std::move(is_chained)),
        only_chains_read_(
            find_read_only_by([this](const Operation& reader) { return takes_steps(reader); })) {}

  void rewrite(Operation& operation) {
    if (operation.layer) {
      if (!operation.chained.pre.empty()) return;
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
    take_batch_norm(operation);
  }

  /// Goes before all else, since a chain can tell how small an activation may make its operand.
  void take_steps(Operation& operation) {
    if (!takes_steps(operation) || program_.layer_of(operation).norm != Norm::none) return;
    take_pad(operation);
    Operation stepped = operation;
    std::vector<Step>& steps = stepped.chained.pre;
    for (View& x = stepped.x; is_read_once(x) || only_chains_read_[x.tensor];) {
      const Step* const step = lone_step(maker_of(x));
      if (step == nullptr || !suits_chains(*step) || !program_.has_all_channels(x)) break;
      steps.insert(steps.begin(), *step);
      if (step->operand) steps.front().operand = cropped(*step->operand, x.left, x.right);
      x = within(maker_of(x)->x, x);
    }
    if (std::ranges::all_of(steps, is_leaky_relu)) return;
    replace(operation, stepped);
    take_batch_norm(operation);
  }

 private:
  [[nodiscard]] bool takes_steps(const Operation& operation) const {
    return operation.layer && !is_chained_.empty() &&
           is_chained_[program_.sources[*operation.layer].conv];
  }

  static bool suits_chains(const Step& step) {
    const pass::Step& settings = step.settings;
    const bool is_mask = settings.kind == StepKind::multiply && !settings.is_stretched &&
                         step.operand && step.operand->channels == 1;
    return is_mask || settings.kind == StepKind::activate || settings.kind == StepKind::scale;
  }

  void take_batch_norm(Operation& operation) {
    const int index = operation.layer.value_or(0);
    Layer& layer = program_.layers[index];
    const Operation* const maker = private_maker_of(operation.x);
    if (!is_batch_norm(maker) || layer.norm != Norm::none) return;
    const Step& step = maker->pass.steps.front();
    layer.norm = step.moments ? Norm::batch : Norm::running;
    layer.eps = step.settings.eps;
    program_.sources[index].input_norm = step.weights;
    Operation normalized = operation;
    normalized.x = maker->x;
    replace(operation, normalized);
  }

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
    const Step& step = operation.pass.steps.front();
    Operation joined = *maker;
    ChainedSteps& chained = joined.chained;
    const bool is_open = layer.post.is_identity() && chained.post.empty();
    const bool is_before_sum = is_open && !maker->addend;
    if (is_open && is_leaky_relu(step) && (maker->addend || chained.mid.empty())) {
      const bool is_mid = !maker->addend && layer.mid.is_identity();
      (is_mid ? layer.mid : layer.post) = step.settings.activation;
    } else if (is_before_sum && step.settings.kind == StepKind::add && commutes(operation)) {
      joined.addend = step.operand;
    } else if (takes_steps(*maker) && suits_chains(step)) {
      (is_before_sum ? chained.mid : chained.post).push_back(step);
    } else if (!is_open || !chained.mid.empty() || !fold_norm(*maker, step)) {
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
  std::vector<bool> is_chained_;
  std::vector<bool> only_chains_read_;
};

}  // namespace

void take_input_norms(Program& program) {
  LayerFolder folder(program, NormFolding::off);
  for (Operation& operation : program.operations) folder.take_norm(operation);
  drop_unused(program);
}

void fold_into_layers(Program& program, NormFolding norms, const std::vector<bool>& is_chained) {
  if (!is_chained.empty()) {
    LayerFolder first(program, norms, is_chained);
    for (Operation& operation : program.operations) first.take_steps(operation);
  }
  // It starts by dropping the steps that were taken, which could still join the layer before them.
  LayerFolder folder(program, norms, is_chained);
  for (Operation& operation : program.operations) folder.rewrite(operation);
  drop_unused(program);
}

}  // namespace atrous::graph
