// Operators on whole networks. Both give an empty list if the inputs do not fit the graph.
#include <torch/csrc/stable/library.h>

#include <optional>
#include <vector>

#include "call.hpp"
#include "network_cache.hpp"
#include "tensors.hpp"

namespace atrous::binding {
namespace {

using Tensors = std::vector<Tensor>;

std::optional<NetworkShape> shape_of(const KnownNetwork& network, const Tensors& inputs,
                                     Flags flags) {
  const std::vector<std::int64_t>& channels = network.input_channels();
  if (inputs.size() != channels.size()) {
    refuse("the network takes ", channels.size(), " inputs, but got ", inputs.size());
  }
  const Tensor& first = inputs.front();
  NetworkShape shape{.type = type_of("x", first), .allow_tf32 = flags.allow_tf32()};
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Shape sizes = inputs[i].sizes();
    if (sizes.size() != 3 || sizes[0] != first.sizes()[0] || sizes[1] != channels[i] ||
        inputs[i].scalar_type() != first.scalar_type() ||
        Place::of(inputs[i]) != Place::of(first)) {
      return std::nullopt;
    }
    shape.batch = sizes[0];
    shape.lengths.push_back(sizes[2]);
  }
  return shape;
}

/// Takes each layer's parameters from the flat list, and refuses what the layer operator refuses.
class ParameterReader {
 public:
  ParameterReader(const Tensors& parameters, Views& views, DataType type, Flags flags)
      : next_(parameters.begin()), views_(views), type_(type), is_autocast_(flags.autocast()) {}

  LayerWeights read(const KnownNetwork::Signature& signature) {
    LayerWeights weights;
    for (const auto& [name, member, shape, is_optional] : signature.parameters) {
      const bool is_of_norm = member != &LayerWeights::weight && member != &LayerWeights::bias;
      // Models spell a value for each channel in many shapes, such as (1, channels, 1).
      const bool has_own_shape = !signature.is_layer && next_->numel() == shape.front();
      weights.*member = take(name, has_own_shape ? next_->sizes() : Shape(shape),
                             is_of_norm && signature.has_batch_norm ? DataType::f32 : type_);
    }
    return weights;
  }

 private:
  Array take(const char* name, Shape shape, DataType also_allowed) {
    const Array array = views_.array(name, *next_++, shape);
    if (array.type != type_ && array.type != also_allowed && !is_autocast_) {
      refuse(name, " has type ", text_of(array.type), ", but x has type ", text_of(type_));
    }
    return array;
  }

  Tensors::const_iterator next_;
  Views& views_;
  DataType type_;
  bool is_autocast_;
};

std::vector<LayerWeights> weights_of(const KnownNetwork& network, const Tensors& parameters,
                                     ParameterReader reader) {
  if (parameters.size() != network.parameter_count()) {
    refuse("the network takes ", network.parameter_count(), " parameters, but got ",
           parameters.size());
  }
  std::vector<LayerWeights> weights;
  weights.reserve(network.signatures().size());
  for (const KnownNetwork::Signature& signature : network.signatures()) {
    weights.push_back(reader.read(signature));
  }
  return weights;
}

Tensors run_network(const Tensor& graph, const Tensors& inputs, const Tensors& parameters,
                    std::int64_t flag_bits) {
  const Flags flags{flag_bits};
  KnownNetwork& network = KnownNetwork::find(graph);
  const std::optional<NetworkShape> shape = shape_of(network, inputs, flags);
  if (!shape) return {};
  const Place place = Place::of(inputs.front());
  Call call(place, flags);
  const std::optional<Schedule> schedule = network.schedule(*shape, place, call.context());
  if (!schedule) return {};

  Views views(place);
  const std::vector<LayerWeights> weights =
      weights_of(network, parameters, {parameters, views, shape->type, flags});
  std::vector<Signal> input_signals;
  input_signals.reserve(inputs.size());
  for (const Tensor& input : inputs) {
    input_signals.push_back(views.signal("x", input, input.sizes(), shape->type));
  }
  Tensors outputs;
  std::vector<MutableSignal> output_signals;
  for (const auto [channels, length] : schedule->output_shapes()) {
    outputs.push_back(allocate(place, {shape->batch, channels, length}, dtype_of(shape->type)));
    output_signals.push_back(MutableSignal::dense(outputs.back().data_ptr(), channels, length));
  }
  schedule->run({.inputs = input_signals, .weights = weights, .outputs = output_signals},
                call.launch_context(schedule->workspace_bytes()));
  return outputs;
}

/// The number of stages, then for each: whether it is a chain, its number of layers, and those.
std::vector<std::int64_t> list_stages(const Tensor& graph, const Tensors& inputs,
                                      std::int64_t flag_bits) {
  const Flags flags{flag_bits};
  KnownNetwork& network = KnownNetwork::find(graph);
  const std::optional<NetworkShape> shape = shape_of(network, inputs, flags);
  if (!shape) return {};
  const Place place = Place::of(inputs.front());
  const Call call(place, flags);
  const std::optional<Schedule> schedule = network.schedule(*shape, place, call.context());
  if (!schedule) return {};

  const std::vector<Schedule::Stage> stages = schedule->stages();
  std::vector<std::int64_t> list{std::ssize(stages)};
  for (const auto& [layers, is_chain] : stages) {
    list.insert(list.end(), {is_chain, std::ssize(layers)});
    list.insert(list.end(), layers.begin(), layers.end());
  }
  return list;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_run_network", TORCH_BOX(&run_network));
  library.impl("_network_stages", TORCH_BOX(&list_stages));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(atrous, library) {
  library.def(
      "_run_network(Tensor graph, Tensor[] inputs, Tensor[] parameters, int flags) -> Tensor[]");
  library.def("_network_stages(Tensor graph, Tensor[] inputs, int flags) -> int[]");
}

STABLE_TORCH_LIBRARY_IMPL(atrous, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(atrous, CUDA, library) { implement(library); }

}  // namespace atrous::binding
