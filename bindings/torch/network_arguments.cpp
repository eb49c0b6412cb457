#include "network_arguments.hpp"

namespace atrous::binding {
namespace {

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

}  // namespace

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
        (inputs[i].scalar_type() != first.scalar_type() && !is_mask(inputs[i])) ||
        Place::of(inputs[i]) != Place::of(first)) {
      return std::nullopt;
    }
    shape.batch = sizes[0];
    shape.lengths.push_back(sizes[2]);
  }
  return shape;
}

std::vector<LayerWeights> weights_of(const KnownNetwork& network, const Tensors& parameters,
                                     Views& views, DataType type, Flags flags) {
  if (parameters.size() != network.parameter_count()) {
    refuse("the network takes ", network.parameter_count(), " parameters, but got ",
           parameters.size());
  }
  ParameterReader reader(parameters, views, type, flags);
  std::vector<LayerWeights> weights;
  weights.reserve(network.signatures().size());
  for (const KnownNetwork::Signature& signature : network.signatures()) {
    weights.push_back(reader.read(signature));
  }
  return weights;
}

std::vector<Signal> signals_of(const Tensors& inputs, Views& views, DataType type) {
  std::vector<Signal> signals;
  signals.reserve(inputs.size());
  for (const Tensor& input : inputs)
    signals.push_back(views.signal("x", input, input.sizes(), type));
  return signals;
}

std::vector<MaskDraw> draws_of(std::span<const std::int64_t> fields) {
  constexpr std::size_t count = 6;
  if (fields.size() % count != 0) refuse("a mask's draw has ", count, " fields");
  std::vector<MaskDraw> draws;
  for (; !fields.empty(); fields = fields.subspan(count)) {
    draws.push_back({static_cast<std::size_t>(fields[0]), static_cast<std::uint64_t>(fields[1]),
                     static_cast<std::uint64_t>(fields[2]), static_cast<int>(fields[3]),
                     fields[4] != 0, static_cast<std::uint32_t>(fields[5])});
  }
  return draws;
}

std::vector<MutableSignal> allocate_outputs(const std::vector<Schedule::OutputShape>& shapes,
                                            std::int64_t batch, DataType type, Place place,
                                            Tensors& outputs) {
  std::vector<MutableSignal> signals;
  for (const auto [channels, length] : shapes) {
    outputs.push_back(allocate(place, {batch, channels, length}, dtype_of(type)));
    signals.push_back(MutableSignal::dense(outputs.back().data_ptr(), channels, length));
  }
  return signals;
}

}  // namespace atrous::binding
