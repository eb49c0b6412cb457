#include "training/program.hpp"

#include <utility>

#include "graph/lowering.hpp"
#include "graph/rewrites.hpp"
#include "pass_activations.hpp"
#include "training/dropout.hpp"

namespace atrous::training {
namespace {

using graph::Pass;

/// A layer's last activation goes to the layers that read it, whose gradients apply it for free.
void pass_activations_on(Program& program) {
  std::vector<std::vector<Layer*>> takers(program.channels.size());
  std::vector<int> reads = graph::drop_unused(program);
  for (auto it = program.operations.rbegin(); it != program.operations.rend(); ++it) {
    if (!it->layer) continue;
    Layer& layer = program.layers[*it->layer];
    if (layer.norm == Norm::none && layer.pre.is_identity()) takers[it->x.tensor].push_back(&layer);
    if (std::ssize(takers[it->result]) != reads[it->result]) continue;
    const bool ends_with_mid = !it->addend && layer.post.is_identity();
    const Activation last = std::exchange(ends_with_mid ? layer.mid : layer.post, {});
    for (Layer* const taker : takers[it->result]) taker->pre = last;
  }
}

/// The rescale rule needs each activation's input, and a layer keeps only `mid`'s.
void split_off_posts(Program& program) {
  for (const Operation& operation : std::exchange(program.operations, {})) {
    program.operations.push_back(operation);
    if (!operation.layer || program.layer_of(operation).post.is_identity()) continue;
    const View sum{.tensor = static_cast<int>(program.channels.size()),
                   .channels = program.channels[operation.result]};
    program.channels.push_back(sum.channels);
    program.lengths.push_back(program.lengths[operation.result]);
    program.operations.back().result = sum.tensor;
    const graph::Step post{
        {.activation = std::exchange(program.layers[*operation.layer].post, {})}};
    program.operations.push_back({.x = sum, .result = operation.result, .pass = {.steps = {post}}});
  }
}

Kind kind_of(const pass::Step& step) {
  switch (step.kind) {
    case pass::Step::Kind::scale:
      return Kind::scale;
    case pass::Step::Kind::normalize:
      return Kind::normalize;
    case pass::Step::Kind::add:
      return Kind::add;
    case pass::Step::Kind::multiply:
      return Kind::multiply;
    case pass::Step::Kind::activate:
      break;
  }
  return step.activation.kind == Activation::Kind::leaky_relu ? Kind::rectify : Kind::activate;
}

}  // namespace

Program lower(const Graph& graph, std::span<const int64_t> node_lengths,
              const TrainingGoals& goals) {
  Program program = graph::lower(graph, node_lengths);
  if (!goals.masks.empty()) fuse_dropouts(program, goals.masks);
  graph::take_input_norms(program);
  graph::fold_into_layers(program, graph::NormFolding::off);
  pass_activations_on(program);
  if (goals.references > 0) split_off_posts(program);
  program.last_readers = graph::find_last_readers(program);
  for (std::size_t i = 0; goals.copies_weights && i < program.layers.size(); ++i) {
    auto& derivation = program.sources[i].derivation;
    if (!derivation) derivation = graph::derivation_of(program.layers[i]);
  }
  return program;
}

Kind kind_of(const Operation& operation) {
  if (operation.layer) return Kind::layer;
  if (operation.pass.steps.size() > 1) return Kind::drop;
  if (!operation.pass.steps.empty()) return kind_of(step_of(operation).settings);
  if (const auto* const map = operation.ending<Pass::Map>()) {
    if (map->merges()) return Kind::merge;
    return map->spread.stride > 1 ? Kind::spread : Kind::pad;
  }
  if (operation.ending<Pass::Filter>() != nullptr) return Kind::filter;
  return operation.ending<Pass::Measure>() != nullptr ? Kind::measure : Kind::softmax;
}

bool reads_own_result(const Operation& operation) {
  const Kind kind = kind_of(operation);
  if (kind != Kind::activate) return kind == Kind::softmax;
  return pass::with_definition<pass::ExactMath<float>>(
      step_of(operation).settings.activation, 0, 0,
      []<class Definition>(Definition) { return HasGradientAtOutput<Definition>; });
}

std::optional<int> weights_of(const Program& program, const Operation& operation) {
  if (operation.layer) return program.sources[*operation.layer].weights;
  if (const auto* const filter = operation.ending<Pass::Filter>()) return filter->weights;
  return kind_of(operation) == Kind::activate ? step_of(operation).weights : std::nullopt;
}

std::optional<int> norm_weights_of(const Program& program, const Operation& operation) {
  if (!operation.layer) {
    return operation.pass.steps.empty() ? std::nullopt : step_of(operation).weights;
  }
  if (program.layer_of(operation).norm == Norm::none) return std::nullopt;
  const graph::LayerSource& source = program.sources[*operation.layer];
  return source.input_norm.value_or(source.weights);
}

std::vector<bool> find_differentiated(const Program& program, const std::vector<bool>& inputs,
                                      const std::function<bool(const Operation&)>& is_wanted) {
  std::vector<bool> is_differentiated(program.channels.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) is_differentiated[program.inputs[i]] = inputs[i];
  for (const Operation& operation : program.operations) {
    bool depends = is_wanted(operation);
    operation.for_each_operand([&](View view) { depends |= is_differentiated[view.tensor]; });
    is_differentiated[operation.result] = depends;
  }
  return is_differentiated;
}

}  // namespace atrous::training
