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

bool takes_room(const Program& program, int layer, const SourceReading& reading) {
  return program.sources[layer].derivation && (reading.casts || !reading.has(layer));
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

SourceReading choose_source_reading(const Program& program, const Ranges& ranges, int64_t batch,
                                    bool casts) {
  SourceReading reading{std::vector<bool>(program.layers.size()), casts};
  for (const Operation& operation : program.operations) {
    if (!operation.layer) continue;
    const auto& derivation = program.sources[*operation.layer].derivation;
    // A cast has room for only the layer's own taps.
    if (!derivation || (casts && derivation->phases < derivation->period)) continue;
    reading.layers[*operation.layer] =
        cpu::should_read_source(*derivation, batch * ranges.needed(operation.result).size());
  }
  return reading;
}

std::size_t derived_bytes(const Program& program, DataType type, const SourceReading& reading) {
  std::size_t bytes = 0;
  for (const Operation& operation : program.operations) {
    if (!operation.layer || !takes_room(program, *operation.layer, reading)) continue;
    const Layer& layer = program.layer_of(operation);
    bytes += weight_bytes(layer, type) + bias_bytes(layer);
  }
  return bytes;
}

ProgramWeights::ProgramWeights(const Program& program, std::span<const LayerWeights> given,
                               DataType type, std::byte* memory, const SourceReading& reading)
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
    if (takes_room(program, *operation.layer, reading)) {
      derivation.weight = {memory, type};
      memory += weight_bytes(layer, type);
      if (!source.is_partial && (source.norm || weights.bias.data != nullptr)) {
        derivation.bias = reinterpret_cast<float*>(memory);
      }
      memory += bias_bytes(layer);
    }
    if (!reading.has(*operation.layer)) {
      derivations.push_back(derivation);
      weights.weight = derivation.weight;
      weights.bias = {derivation.bias, DataType::f32};
      continue;
    }
    if (reading.casts) {
      derivations.push_back(cast_of(derivation));
      derivation.source = derivation.weight;
    }
    if (source.is_partial) {  // It keeps only the norm's scale.
      derivation.source_bias = derivation.norm.running_mean = derivation.norm.beta = {};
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
