#include "graph/lowering.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

#include "graph/refuse.hpp"
#include "plan/arithmetic.hpp"

namespace atrous::graph {
namespace {

using StepKind = pass::Step::Kind;

/// A layer's taps, dealt out in turn to `period` phases. If they do not go evenly, the first
/// phases have one more. Those make a layer of their own, since a zero tap would spread NaN.
std::vector<pass::Derivation> deal_taps(const Layer& layer, int64_t period) {
  pass::Derivation longer = derivation_of(layer);
  longer.period = period;
  longer.taps = ceil_div(layer.kernel_size, period);
  longer.phases = layer.kernel_size - (longer.taps - 1) * period;
  if (longer.phases == period) return {longer};
  pass::Derivation shorter = longer;
  shorter.first_phase = longer.phases;
  shorter.phases = period - longer.phases;
  --shorter.taps;
  return {longer, shorter};
}

/// After this many taps, a strided layer's next tap reads the same phase again.
int64_t period_of(const Layer& layer) {
  const int64_t taps = layer.kernel_size;
  const int64_t period = std::min(taps, layer.stride / std::gcd(layer.stride, layer.dilation));
  // A phase for each tap can move less than the second layer that uneven phases need.
  const bool unfolds =
      taps % period != 0 && (taps - period) * layer.in_channels <= layer.out_channels;
  return unfolds ? taps : period;
}

/// Gives a node's result.
class Lowerer {
 public:
  Lowerer(Program& program, std::span<const int64_t> node_lengths, const std::vector<bool>& is_wide)
      : program_(program), node_lengths_(node_lengths), is_wide_(is_wide) {}

  void lower_next() {
    const Graph::Node& node = program_.graph.nodes[this_node()];
    std::vector<Parameter> parameters = parameters_of(node, program_.node_channels[this_node()]);
    weights_.reset();
    if (!parameters.empty()) {
      weights_ = static_cast<int>(program_.parameters.size());
      program_.parameters.push_back(std::move(parameters));
    }
    views_.push_back(std::visit(*this, node));
    convs_ += std::holds_alternative<Graph::Conv>(node);
  }

  [[nodiscard]] View view_of(int node) const { return views_[node]; }

  View operator()(const Graph::Input& input) {
    const View view = define(input.channels, {this_node()});
    program_.inputs.push_back(view.tensor);
    return view;
  }

  View operator()(const Graph::Conv& conv) {
    const Layer& layer = conv.layer;
    View x = views_[conv.x];
    std::optional<View> residual;
    if (conv.residual) residual = views_[*conv.residual];
    if (fits_layer_kernel(layer) && !is_wide()) {
      return add_layer(layer, source(), x, {this_node()}, residual);
    }

    if (layer.norm != Norm::none) {
      x = normalize(x, {.statistics = statistics_of(layer.norm), .eps = layer.eps});
    }
    x = activate(convolve(activate(x, layer.pre), layer), layer.mid);
    if (residual) x = apply(x, {.settings = {.kind = StepKind::add}, .operand = residual});
    return activate(x, layer.post);
  }

  View operator()(const Graph::Sum& sum) { return combine(StepKind::add, sum.first, sum.second); }
  View operator()(const Graph::Product& product) {
    return combine(StepKind::multiply, product.first, product.second);
  }

  View operator()(const Graph::Crop& crop) const {
    const View view = cropped(views_[crop.x], crop.left, crop.right);
    if (std::max(view.left, view.right) > max_length) refuse("the crops leave nothing");
    return view;
  }

  View operator()(const Graph::Channels& part) const {
    return channels_of(views_[part.x], part.first, part.count);
  }

  View operator()(const Graph::Pad& pad) {
    const View x = views_[pad.x];
    if (pad.left + pad.right == 0) return x;
    const Pass::Map map{
        .spread = {.padding = pad.mode, .first = -pad.left}, .pads = true, .pad_right = pad.right};
    return add_pass(x, {.end = map}, x.channels, {this_node()});
  }

  View operator()(const Graph::Scale& scale) {
    return apply(views_[scale.x],
                 {{.kind = StepKind::scale, .factor = scale.factor, .offset = scale.offset}});
  }

  View operator()(const Graph::Activate& node) {
    if (!weights_) return activate(views_[node.x], node.activation);
    return apply(
        views_[node.x],
        {{.activation = node.activation, .shares_weights = node.shares_weights}, weights_});
  }

  View operator()(const Graph::Normalize& norm) { return normalize(views_[norm.x], norm); }

  View operator()(const Graph::Softmax& softmax) {
    const View x = views_[softmax.x];
    return add_pass(x, {.end = Pass::Softmax{softmax.is_log}}, x.channels, length_of(x));
  }

 private:
  [[nodiscard]] int this_node() const { return static_cast<int>(views_.size()); }
  [[nodiscard]] bool is_wide() const { return !is_wide_.empty() && is_wide_[convs_]; }
  [[nodiscard]] LayerSource source() const { return {weights_.value_or(0), convs_}; }
  [[nodiscard]] Length length_of(View view, int64_t extra = 0) const {
    const Length whole = program_.lengths[view.tensor];
    return {whole.node, whole.extra - view.left - view.right + extra};
  }

  View define(int64_t channels, Length length) {
    program_.channels.push_back(channels);
    program_.lengths.push_back(length);
    return {.tensor = static_cast<int>(program_.channels.size()) - 1, .channels = channels};
  }

  View add_layer(const Layer& layer, const LayerSource& source, View x, Length length,
                 std::optional<View> addend = {}) {
    const View result = define(layer.out_channels, length);
    program_.operations.push_back(
        {static_cast<int>(program_.layers.size()), x, addend, result.tensor});
    program_.layers.push_back(layer);
    program_.sources.push_back(source);
    return result;
  }

  View add_pass(View x, Pass pass, int64_t channels, Length length) {
    const View result = define(channels, length);
    program_.operations.push_back({.x = x, .result = result.tensor, .pass = std::move(pass)});
    return result;
  }

  View apply(View x, const Step& step) {
    return add_pass(x, {.steps = {step}}, x.channels, length_of(x));
  }

  View activate(View x, Activation activation) {
    if (activation.is_identity()) return x;
    if (is_wide_.empty()) return apply(x, {{.activation = activation}});
    // The wide kernel stores what a layer reads, so branches that start alike share it.
    const auto [known, is_new] = activated_.try_emplace({x, activation.kind, activation.slope});
    if (is_new) known->second = apply(x, {{.activation = activation}});
    return known->second;
  }

  View normalize(View x, const Graph::Normalize& norm) {
    Step step{{.kind = StepKind::normalize,
               .statistics = norm.statistics,
               .groups = norm.groups,
               .eps = static_cast<float>(norm.eps)},
              weights_};
    if (norm.statistics != Statistics::none && norm.statistics != Statistics::running) {
      step.moments = add_pass(x, {.end = Pass::Measure{norm}}, 1, length_of(x));
    }
    return apply(x, step);
  }

  View combine(StepKind kind, int whole, int repeated) {
    const auto size_of = [&](int node) {
      return std::pair(views_[node].channels, node_lengths_.empty() ? 0 : node_lengths_[node]);
    };
    if (size_of(whole) < size_of(repeated)) std::swap(whole, repeated);
    const bool is_stretched = size_of(repeated).second < size_of(whole).second;
    return apply(views_[whole], {.settings = {.kind = kind, .is_stretched = is_stretched},
                                 .operand = views_[repeated]});
  }

  /// A layer's convolution and bias alone.
  View convolve(View x, Layer layer) {
    layer.norm = Norm::none;
    layer.pre = layer.mid = layer.post = {};
    if (layer.form == Layer::Form::depthwise) {
      const Pass::Filter filter{layer, source().weights, convs_};
      return add_pass(x, {.end = filter}, x.channels, {this_node()});
    }
    if (is_wide()) {
      const Pass::Wide wide{layer, source().weights, convs_};
      return add_pass(x, {.end = wide}, layer.out_channels, {this_node()});
    }
    if (layer.form == Layer::Form::transposed) return convolve_transposed(x, layer);
    if (layer.stride > 1) return convolve_strided(x, layer);
    return add_layer(layer, source(), x, {this_node()});
  }

  /// The input's phases become channels.
  View convolve_strided(View x, const Layer& layer) {
    const int64_t period = period_of(layer);
    const std::vector<pass::Derivation> parts = deal_taps(layer, period);
    const int64_t most_taps = parts.front().taps;
    const int64_t dilation = most_taps == 1 ? 1 : period * layer.dilation / layer.stride;
    const Pass::Map map{.spread = {.first = -layer.pad_left,
                                   .stride = layer.stride,
                                   .phases = period,
                                   .spacing = layer.dilation},
                        .pads = layer.pad_left + layer.pad_right > 0,
                        .pad_right = layer.pad_right};
    const View phases =
        add_pass(x, {.end = map}, period * x.channels, {this_node(), (most_taps - 1) * dilation});
    std::optional<View> sum;
    for (const pass::Derivation& part : parts) {
      const View own = channels_of(phases, part.first_phase * x.channels, part.phases * x.channels);
      LayerSource derived = source();
      derived.derivation = part;
      derived.is_partial = &part != &parts.back();
      sum = add_layer({own.channels, layer.out_channels, part.taps, dilation}, derived,
                      cropped(own, 0, (most_taps - part.taps) * dilation), {this_node()}, sum);
    }
    return sum.value_or(x);
  }

  /// The output's phases are worked out as channels. Position q of each belongs to the full
  /// result's positions from q * stride on.
  View convolve_transposed(View x, const Layer& layer) {
    const int64_t stride = layer.stride;
    const int64_t first = layer.pad_left / stride;
    // How far the phases go on after x ends, which may be negative.
    const int64_t tail = layer.kernel_size - 1 - layer.pad_right;
    const int64_t beyond = tail >= 0 ? tail / stride : -ceil_div(-tail, stride);

    std::vector<View> results;
    for (const pass::Derivation& part : deal_taps(layer, stride)) {
      const int64_t start = std::min(first, part.taps - 1);
      const Layer dense{.in_channels = x.channels,
                        .out_channels = part.phases * layer.out_channels,
                        .kernel_size = part.taps,
                        .pad_left = part.taps - 1 - start,
                        .pad_right = std::max<int64_t>(beyond, 0)};
      LayerSource derived = source();
      derived.derivation = part;
      const View result = add_layer(dense, derived, x, length_of(x, dense.pad_right - start));
      results.push_back(cropped(result, first - start, dense.pad_right - beyond));
    }
    if (stride == 1) return results.front();

    Pass::Map map{.merge = {.count = stride, .first = layer.pad_left % stride}};
    if (results.size() > 1) {
      map.rest = results.back();
      map.merge.rest_phase = results.front().channels / layer.out_channels;
    }
    return add_pass(results.front(), {.end = map}, layer.out_channels, {this_node()});
  }

  Program& program_;
  std::span<const int64_t> node_lengths_;
  const std::vector<bool>& is_wide_;
  std::vector<View> views_;
  std::map<std::tuple<View, Activation::Kind, float>, View> activated_;
  std::optional<int> weights_;  // Of this node.
  int convs_ = 0;               // Before this node.
};

}  // namespace

bool fits_layer_kernel(const Layer& layer) {
  const auto is_leaky = [](Activation a) { return a.kind == Activation::Kind::leaky_relu; };
  return layer.form == Layer::Form::dense && layer.stride == 1 && is_leaky(layer.pre) &&
         is_leaky(layer.mid) && is_leaky(layer.post);
}

Program lower(const Graph& graph, std::span<const int64_t> node_lengths,
              const std::vector<bool>& is_wide) {
  Program program;
  program.graph = graph;
  program.node_channels = check_nodes(graph);
  Lowerer lowerer(program, node_lengths, is_wide);
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    check_part("node", i, [&] { lowerer.lower_next(); });
  }
  for (const int output : graph.outputs) program.outputs.push_back(lowerer.view_of(output));
  return program;
}

}  // namespace atrous::graph
