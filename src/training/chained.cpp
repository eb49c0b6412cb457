#include "training/chained.hpp"

#include "graph/runner.hpp"
#include "training/backward.hpp"

namespace atrous::training {
namespace {

void run_part(Run& run, const ChainedRun& chained, const graph::Plan& part, const NetworkArgs& args,
              std::span<const LayerWeights> of_layers) {
  run.launch(part.workspace_bytes(), [&](const Context& context) {
    auto* const arena = static_cast<std::byte*>(context.workspace);
    std::byte* const packed = arena + part.arena_bytes;
    const graph::Runner runner(
        part, args, of_layers,
        {arena, packed, packed + part.packed_bytes, run.note<std::uint16_t>(chained.gates)},
        context);
    runner.pack();
    runner.run();
  });
}

MutableArray transposed_weight(const Run& run, const ChainedRun& chained, int layer) {
  return {run.note<float>(chained.transposed_weights[layer]), DataType::f32};
}

}  // namespace

void add_derivations(const Run& run, const ChainedRun& chained,
                     std::vector<pass::Derivation>& derivations) {
  const Program& transposed = *chained.backward->program;
  for (const Operation& operation : transposed.operations) {
    if (!operation.layer) continue;
    const int layer = *operation.layer;
    pass::Derivation& derivation =
        derivations.emplace_back(graph::derivation_of(transposed.layers[layer]));
    derivation.is_transposed = true;
    derivation.source = run.args.network.weights[run.program.sources[layer].weights].weight;
    derivation.norm = run.weights.of_layers[layer];
    derivation.eps = static_cast<float>(run.program.layers[layer].eps);
    derivation.weight = transposed_weight(run, chained, layer);
  }
}

void run_chained(Run& run, const ChainedRun& chained) {
  const Program& part = *chained.forward->program;
  const auto signal_of = [&](int tensor) {
    return run.signal({tensor}, run.plan.ranges.needed(tensor).first);
  };
  std::vector<Signal> inputs(part.inputs.size());
  std::ranges::transform(part.inputs, inputs.begin(), signal_of);
  std::vector<MutableSignal> outputs;
  for (const Operation& operation : part.operations) {
    if (std::ranges::count(part.outputs, operation.result, &View::tensor) == 0) continue;
    run.house(operation);
    outputs.push_back(signal_of(operation.result));
  }
  run_part(run, chained, *chained.forward, {inputs, {}, outputs}, run.weights.of_layers);
}

void differentiate_chained(Backward& backward, const ChainedRun& chained) {
  Run& run = backward.run;
  const auto has_terms = [&](GradientOf end) { return backward.gradients.has_any(end.tensor); };
  if (std::ranges::none_of(chained.given, has_terms)) return;
  const auto all_of = [&](int tensor) { return backward.all_of(run.program.whole(tensor)); };
  std::map<int, Buffer> buffers;  // Of the backward program's tensors.
  std::vector<Signal> inputs;
  inputs.reserve(chained.given.size());
  for (const auto [tensor, gradient] : chained.given) {
    inputs.push_back((buffers[gradient] = backward.gradients.take(all_of(tensor))).signal);
  }
  std::vector<MutableSignal> outputs;
  for (const auto& ends : {chained.found, chained.trained}) {
    for (const auto [tensor, gradient] : ends) {
      const auto [place, is_new] = buffers.try_emplace(gradient);
      if (is_new) place->second = run.take(backward.gradients.extent_of(all_of(tensor)));
      outputs.push_back(place->second.signal);
    }
  }
  std::vector<LayerWeights> weights(run.program.layers.size());
  for (int layer = 0; layer < std::ssize(weights); ++layer) {
    weights[layer].weight = transposed_weight(run, chained, layer);
  }
  run_part(run, chained, *chained.backward, {inputs, {}, outputs}, weights);

  const auto needed_part = [&](GradientOf end) {
    const Buffer& whole = buffers.at(end.gradient);
    return Buffer{run.moved(whole.signal, 0, run.plan.ranges.needed(end.tensor).first),
                  whole.block};
  };
  for (const GradientOf end : chained.trained) {
    const auto& operations = run.program.operations;
    differentiate_weights(backward, *std::ranges::find(operations, end.tensor, &Operation::result),
                          needed_part(end).signal);
  }
  for (const GradientOf end : chained.found) {
    if (!backward.wants({end.tensor})) continue;
    backward.gradients.add(
        {end.tensor, all_of(end.tensor).channels, run.plan.ranges.needed(end.tensor)},
        needed_part(end));
  }
}

}  // namespace atrous::training
