#include "graph/weights.hpp"

#include "cpu/forward.hpp"
#include "graph/arena.hpp"
#include "graph/refuse.hpp"

namespace atrous::graph {
namespace {

std::size_t room_for(int64_t count, DataType type) {
  return round_up(static_cast<std::size_t>(count) * size_of(type), Arena::alignment);
}
std::size_t weight_bytes(const Layer& layer, DataType type) {
  return room_for(layer.out_channels * layer.in_channels * layer.kernel_size, type);
}
std::size_t bias_bytes(const Layer& layer) { return room_for(layer.out_channels, DataType::f32); }

bool is_made(const LayerSource& source, Deriving deriving) {
  return source.derivation &&
         (deriving == Deriving::always || !cpu::can_read_source(*source.derivation));
}

}  // namespace

void check_weights(const Program& program, std::span<const LayerWeights> given) {
  for (std::size_t i = 0; i < given.size(); ++i) {
    int expected = 0;
    for (const Parameter& parameter : program.parameters[i]) {
      const bool is_given = (given[i].*parameter.member).data != nullptr;
      if (!is_given && !parameter.is_optional) {
        refuse("set of weights ", i, ": ", parameter.name, " is missing");
      }
      expected += is_given;
    }
    const auto& [weight, bias, gamma, beta, mean, var] = given[i];
    for (const Array array : {weight, bias, gamma, beta, mean, var}) {
      expected -= array.data != nullptr;
    }
    if (expected != 0) refuse("set of weights ", i, " holds an array that its node does not take");
  }
}

std::size_t derived_bytes(const Program& program, DataType type, Deriving deriving) {
  std::size_t bytes = 0;
  for (const Operation& operation : program.operations) {
    if (!operation.layer || !is_made(program.sources[*operation.layer], deriving)) continue;
    const Layer& layer = program.layer_of(operation);
    bytes += weight_bytes(layer, type) + bias_bytes(layer);
  }
  return bytes;
}

ProgramWeights::ProgramWeights(const Program& program, std::span<const LayerWeights> given,
                               DataType type, std::byte* memory, Deriving deriving)
    : of_layers(program.layers.size()), unmade(program.layers.size()) {
  for (const Operation& operation : program.operations) {
    if (!operation.layer) continue;
    const Layer& layer = program.layer_of(operation);
    const LayerSource& source = program.sources[*operation.layer];
    LayerWeights& weights = of_layers[*operation.layer];
    // A pass may have taken the node's own norm.
    if (layer.norm != Norm::none) weights = given[source.input_norm.value_or(source.weights)];
    weights.weight = given[source.weights].weight;
    weights.bias = given[source.weights].bias;
    if (!source.derivation) continue;

    const bool made = is_made(source, deriving);
    pass::Derivation& derivation = made ? derivations.emplace_back(*source.derivation)
                                        : unmade[*operation.layer].emplace(*source.derivation);
    derivation.source = weights.weight;
    derivation.source_bias = weights.bias;
    if (source.norm) derivation.norm = given[*source.norm];
    if (!made) continue;
    derivation.weight = {memory, type};
    memory += weight_bytes(layer, type);
    if (!source.is_partial && (source.norm || weights.bias.data != nullptr)) {
      derivation.bias = reinterpret_cast<float*>(memory);
    }
    memory += bias_bytes(layer);
    weights.weight = derivation.weight;
    weights.bias = {derivation.bias, DataType::f32};
  }
}

}  // namespace atrous::graph
