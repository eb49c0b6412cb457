// The tensors of a call on a whole network, as the core takes them.
#pragma once

#include <optional>
#include <vector>

#include "call.hpp"
#include "network_cache.hpp"

namespace atrous::binding {

using Tensors = std::vector<Tensor>;

/// Whether an input after the first is a dropout's mask, which only training takes.
inline bool is_mask(const Tensor& input) {
  return input.scalar_type() == torch::headeronly::ScalarType::Bool;
}

/// Empty if the inputs do not fit the graph.
std::optional<NetworkShape> shape_of(const KnownNetwork& network, const Tensors& inputs,
                                     Flags flags);

/// From the flat list of all nodes' parameters.
std::vector<LayerWeights> weights_of(const KnownNetwork& network, const Tensors& parameters,
                                     Views& views, DataType type, Flags flags);

std::vector<Signal> signals_of(const Tensors& inputs, Views& views, DataType type);

/// Appends them to `outputs`.
std::vector<MutableSignal> allocate_outputs(const std::vector<Schedule::OutputShape>& shapes,
                                            std::int64_t batch, DataType type, Place place,
                                            Tensors& outputs);

/// Each is MaskDraw's fields, in order.
std::vector<MaskDraw> draws_of(std::span<const std::int64_t> fields);

}  // namespace atrous::binding
