#include "graph/weights.hpp"

#include "backends.hpp"
#include "cpu/source_kernels.hpp"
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

bool takes_room(const LayerSource& source, Deriving deriving) {
  return source.derivation &&
         (deriving != Deriving::unless_cpu_can_read || !cpu::can_read_source(*source.derivation));
}

/// Copies the derivation's source to its weight's place, as it is.
pass::Derivation cast_of(const pass::Derivation& derivation) {
  return {.source = derivation.source,
          .in_channels = derivation.in_channels * derivation.kernel_size,
          .out_channels = derivation.out_channels,
          .weight = derivation.weight};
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
    if (!operation.layer || !takes_room(program.sources[*operation.layer], deriving)) continue;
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

    pass::Derivation derivation = *source.derivation;
    derivation.source = weights.weight;
    derivation.source_bias = weights.bias;
    if (source.norm) derivation.norm = given[*source.norm];
    if (takes_room(source, deriving)) {
      derivation.weight = {memory, type};
      memory += weight_bytes(layer, type);
      if (!source.is_partial && (source.norm || weights.bias.data != nullptr)) {
        derivation.bias = reinterpret_cast<float*>(memory);
      }
      memory += bias_bytes(layer);
    }
    if (deriving == Deriving::always || !cpu::can_read_source(derivation)) {
      derivations.push_back(derivation);
      weights.weight = derivation.weight;
      weights.bias = {derivation.bias, DataType::f32};
      continue;
    }
    if (deriving == Deriving::cast_if_cpu_can_read) {
      derivations.push_back(cast_of(derivation));
      derivation.source = derivation.weight;
    }
    unmade[*operation.layer] = derivation;
  }
}

std::shared_ptr<const Kernels> kernels_for(const std::optional<pass::Derivation>& unmade,
                                           const Context& context) {
  if (unmade) return cpu::source_kernels(selected_backend(context), *unmade);
  return {std::shared_ptr<void>(), &selected_kernels(context)};
}

}  // namespace atrous::graph
