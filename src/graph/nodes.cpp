#include "graph/nodes.hpp"

#include <algorithm>
#include <cmath>

#include "graph/refuse.hpp"
#include "pass_activations.hpp"
#include "validate.hpp"

namespace atrous::graph {
namespace {

using Kind = Activation::Kind;

/// A strided layer's phases count as channels, which kernels hold in 32 bits.
constexpr int64_t max_stride = int64_t{1} << 20;

template <class Enum>
void check_choice(const char* name, Enum choice, Enum last) {
  if (choice > last) refuse("there is no ", name, " ", static_cast<int>(choice));
}

void check_activation(Activation activation) {
  check_choice("kind of activation", activation.kind, Kind::snake);
  if (!std::isfinite(activation.slope)) {
    refuse("an activation's parameter must be finite, but is ", activation.slope);
  }
  if (activation.kind == Kind::leaky_relu && activation.slope < 0) {
    refuse("a leaky ReLU's slope must not be negative, but is ", activation.slope);
  }
}

void check_sides(const char* name, int64_t left, int64_t right) {
  if (std::min(left, right) < 0 || std::max(left, right) > max_length) {
    refuse(name, " must be 0 to ", max_length, " a side, but is ", left, " and ", right);
  }
}

void check_form(const Layer& layer) {
  check_choice("form of layer", layer.form, Layer::Form::depthwise);
  if (layer.stride < 1 || layer.stride > max_stride) {
    refuse("stride must be 1 to ", max_stride, ", but is ", layer.stride);
  }
  if (layer.form == Layer::Form::depthwise) {
    if (layer.in_channels == layer.out_channels) return;
    refuse("a depthwise layer keeps its channels, but has ", layer.in_channels, " and ",
           layer.out_channels);
  }
  const bool is_transposed = layer.form == Layer::Form::transposed;
  if (is_transposed && (layer.dilation != 1 || layer.stride > layer.kernel_size)) {
    refuse("a transposed layer needs dilation 1, and a stride of at most its kernel size");
  }
  const int64_t phases = std::min(layer.stride, layer.kernel_size);
  const int64_t channels = is_transposed ? layer.out_channels : layer.in_channels;
  validate(problem_of({.in_channels = phases * channels, .out_channels = 1}, 1));
}

void check_layer(Layer layer) {
  check_choice("norm", layer.norm, Norm::batch);
  for (Activation* activation : {&layer.pre, &layer.mid, &layer.post}) {
    check_activation(*activation);
    if (pass::has_weights(activation->kind))
      refuse("an activation with weights needs a node of its own");
    *activation = {};
  }
  if (static_cast<double>(layer.kernel_size) * static_cast<double>(layer.dilation) >= max_length) {
    refuse("a kernel of size ", layer.kernel_size, " and dilation ", layer.dilation,
           " is too long");
  }
  validate(problem_of(layer, max_length));  // A length that any valid kernel fits.
  check_form(layer);
}

/// Checks a node against those before it, and gives its channels.
class Checker {
 public:
  explicit Checker(const std::vector<int64_t>& channels) : channels_(channels) {}

  int64_t operator()(const Graph::Input& input) const {
    if (input.channels < 1) refuse("an input needs at least 1 channel, but has ", input.channels);
    validate(problem_of({.in_channels = input.channels, .out_channels = 1}, 1));
    return input.channels;
  }
  int64_t operator()(const Graph::Conv& conv) const {
    check_layer(conv.layer);
    expect("x", conv.x, conv.layer.in_channels);
    if (conv.residual) expect("the residual", *conv.residual, conv.layer.out_channels);
    return conv.layer.out_channels;
  }
  int64_t operator()(const Graph::Sum& sum) const {
    return of_both("the second term", sum.first, sum.second);
  }
  int64_t operator()(const Graph::Product& product) const {
    return of_both("the second factor", product.first, product.second);
  }
  int64_t operator()(const Graph::Crop& crop) const {
    check_sides("a crop", crop.left, crop.right);
    return of(crop.x);
  }
  int64_t operator()(const Graph::Channels& part) const {
    if (part.first < 0 || part.count < 1 || part.count > of(part.x) - part.first) {
      refuse("x has ", of(part.x), " channels, so not ", part.count, " from channel ", part.first);
    }
    return part.count;
  }
  int64_t operator()(const Graph::Pad& pad) const {
    check_choice("mode of padding", pad.mode, Graph::Pad::Mode::circular);
    check_sides("a pad", pad.left, pad.right);
    return of(pad.x);
  }
  int64_t operator()(const Graph::Activate& activate) const {
    check_activation(activate.activation);
    return of(activate.x);
  }
  int64_t operator()(const Graph::Normalize& norm) const {
    check_choice("kind of statistics", norm.statistics, Statistics::position);
    if (!(norm.eps >= 0)) refuse("eps must not be negative, but is ", norm.eps);
    if (norm.groups < 1 || of(norm.x) % norm.groups != 0) {
      refuse(of(norm.x), " channels do not make ", norm.groups, " equal groups");
    }
    return of(norm.x);
  }
  int64_t operator()(const Graph::Scale& scale) const { return of(scale.x); }
  int64_t operator()(const Graph::Softmax& softmax) const { return of(softmax.x); }

  [[nodiscard]] int64_t of(int tensor) const {
    if (tensor < 0 || tensor >= std::ssize(channels_)) {
      refuse("tensor ", tensor, " does not exist yet");
    }
    return channels_[tensor];
  }

 private:
  void expect(const char* name, int tensor, int64_t channels) const {
    if (of(tensor) != channels) {
      refuse(name, " has ", of(tensor), " channels, but must have ", channels);
    }
  }
  [[nodiscard]] int64_t of_both(const char* name, int first, int second) const {
    if (std::min(of(first), of(second)) > 1) expect(name, second, of(first));
    return std::max(of(first), of(second));
  }

  const std::vector<int64_t>& channels_;
};

/// Gives a node's length.
struct Measurer {
  const std::vector<int64_t>& lengths;
  std::span<const int64_t> channels;
  std::span<const int64_t> input_lengths;

  int64_t operator()(const Graph::Input& /*input*/) {
    const int64_t length = input_lengths.front();
    input_lengths = input_lengths.subspan(1);
    return length;
  }
  int64_t operator()(const Graph::Conv& conv) const {
    const int64_t length = of_layer(conv.layer, lengths[conv.x]);
    if (conv.residual) expect("the residual", *conv.residual, length);
    return length;
  }
  int64_t operator()(const Graph::Sum& sum) const {
    return of_both("the second term", sum.first, sum.second);
  }
  int64_t operator()(const Graph::Product& product) const {
    return of_both("the second factor", product.first, product.second);
  }
  int64_t operator()(const Graph::Crop& crop) const {
    if (crop.left + crop.right >= lengths[crop.x]) {
      refuse("a crop of ", crop.left, " and ", crop.right, " leaves nothing of length ",
             lengths[crop.x]);
    }
    return lengths[crop.x] - crop.left - crop.right;
  }
  int64_t operator()(const Graph::Pad& pad) const {
    const int64_t length = lengths[pad.x];
    const int64_t wider = std::max(pad.left, pad.right);
    if ((pad.mode == Graph::Pad::Mode::reflect && wider >= length) ||
        (pad.mode == Graph::Pad::Mode::circular && wider > length)) {
      refuse("a length of ", length, " is too short to give a pad of ", wider);
    }
    return length + pad.left + pad.right;
  }
  int64_t operator()(const auto& pointwise) const { return lengths[pointwise.x]; }

  static int64_t of_layer(const Layer& layer, int64_t length) {
    const int64_t pads = layer.pad_left + layer.pad_right;
    if (layer.form == Layer::Form::transposed) {
      return (length - 1) * layer.stride + layer.kernel_size - pads;
    }
    if (length + pads <= span_of(layer)) {
      refuse("the padded length, ", length + pads, ", is less than the dilated kernel's span, ",
             span_of(layer) + 1);
    }
    return (length + pads - span_of(layer) - 1) / layer.stride + 1;
  }
  [[nodiscard]] int64_t of_both(const char* name, int first, int second) const {
    const auto is_repeated = [&](int tensor, int other) {
      return lengths[tensor] == 1 && channels[tensor] <= channels[other];
    };
    if (is_repeated(first, second)) return lengths[second];
    if (!is_repeated(second, first)) expect(name, second, lengths[first]);
    return lengths[first];
  }
  void expect(const char* name, int tensor, int64_t length) const {
    if (lengths[tensor] != length) {
      refuse(name, " has length ", lengths[tensor], ", but must have length ", length);
    }
  }
};

std::vector<int64_t> weight_shape(const Layer& layer) {
  if (layer.form == Layer::Form::depthwise) return {layer.in_channels, 1, layer.kernel_size};
  if (layer.form == Layer::Form::transposed) {
    return {layer.in_channels, layer.out_channels, layer.kernel_size};
  }
  return {layer.out_channels, layer.in_channels, layer.kernel_size};
}

void add_norm(std::vector<Parameter>& parameters, Statistics statistics, int64_t channels) {
  parameters.push_back({"gamma", &LayerWeights::gamma, {channels}, true});
  parameters.push_back({"beta", &LayerWeights::beta, {channels}, true});
  const bool is_batch = statistics == Statistics::batch;
  if (!is_batch && statistics != Statistics::running) return;
  parameters.push_back({"running_mean", &LayerWeights::running_mean, {channels}, is_batch});
  parameters.push_back({"running_var", &LayerWeights::running_var, {channels}, is_batch});
}

}  // namespace

Problem problem_of(const Layer& layer, int64_t length) {
  return {.in_channels = layer.in_channels,
          .out_channels = layer.out_channels,
          .length = length,
          .kernel_size = layer.kernel_size,
          .dilation = layer.dilation,
          .pad_left = layer.pad_left,
          .pad_right = layer.pad_right,
          .norm = layer.norm,
          .eps = layer.eps,
          .pre = layer.pre,
          .mid = layer.mid,
          .post = layer.post};
}

std::vector<int64_t> check_nodes(const Graph& graph) {
  std::vector<int64_t> channels;
  const Checker checker(channels);
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    check_part("node", i, [&] { channels.push_back(std::visit(checker, graph.nodes[i])); });
  }
  if (graph.outputs.empty()) refuse("the graph has no outputs");
  for (std::size_t i = 0; i < graph.outputs.size(); ++i) {
    check_part("output", i, [&] { static_cast<void>(checker.of(graph.outputs[i])); });
  }
  return channels;
}

void refuse_batch_statistics(std::span<const Graph::Node> nodes) {
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const auto* const conv = std::get_if<Graph::Conv>(&nodes[i]);
    const auto* const norm = std::get_if<Graph::Normalize>(&nodes[i]);
    if ((conv != nullptr && conv->layer.norm == Norm::batch) ||
        (norm != nullptr && norm->statistics == Statistics::batch)) {
      refuse("node ", i, ": inference takes no batch statistics");
    }
  }
}

std::vector<int64_t> measure_lengths(std::span<const Graph::Node> nodes,
                                     std::span<const int64_t> channels,
                                     std::span<const int64_t> input_lengths) {
  const auto inputs = std::ranges::count_if(
      nodes, [](const Graph::Node& node) { return std::holds_alternative<Graph::Input>(node); });
  if (std::ssize(input_lengths) != inputs) {
    refuse("the network has ", inputs, " inputs, but the shape has ", input_lengths.size(),
           " lengths");
  }
  std::vector<int64_t> lengths(nodes.size());
  Measurer measurer{lengths, channels, input_lengths};
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    check_part("node", i, [&] {
      lengths[i] = std::visit(measurer, nodes[i]);
      if (lengths[i] < 1 || lengths[i] > max_length) {
        refuse("a length must be 1 to ", max_length, ", but is ", lengths[i]);
      }
    });
  }
  return lengths;
}

std::vector<Parameter> parameters_of(const Graph::Node& node, int64_t channels) {
  std::vector<Parameter> parameters;
  if (const auto* const conv = std::get_if<Graph::Conv>(&node)) {
    const Layer& layer = conv->layer;
    parameters.push_back({"weight", &LayerWeights::weight, weight_shape(layer)});
    parameters.push_back({"bias", &LayerWeights::bias, {channels}, true});
    if (layer.norm != Norm::none)
      add_norm(parameters, statistics_of(layer.norm), layer.in_channels);
  } else if (const auto* const norm = std::get_if<Graph::Normalize>(&node)) {
    add_norm(parameters, norm->statistics, channels);
  } else if (const auto* const activate = std::get_if<Graph::Activate>(&node)) {
    const std::vector<int64_t> shape{activate->shares_weights ? 1 : channels};
    if (pass::has_weights(activate->activation.kind)) {
      parameters.push_back({"weight", &LayerWeights::weight, shape});
    }
    if (activate->activation.kind == Kind::snake) {
      parameters.push_back({"beta", &LayerWeights::beta, shape});
    }
  }
  return parameters;
}

}  // namespace atrous::graph
