#include "reference/graph.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <utility>

#include "graph/nodes.hpp"
#include "pass_activations.hpp"

namespace atrous::reference {
namespace {

using graph::Statistics;
using std::int64_t;

/// (sample, channel, position).
using Function = std::function<double(int64_t, int64_t, int64_t)>;

struct Tensor {
  Tensor(int64_t batch, int64_t channels, int64_t length, const Function& value)
      : batch(batch), channels(channels), length(length) {
    for (int64_t i = 0; i < batch * channels * length; ++i) {
      values.push_back(value(i / length / channels, i / length % channels, i % length));
    }
  }

  /// One channel or position is repeated.
  double operator()(int64_t n, int64_t c, int64_t t) const {
    return values[(n * channels + (channels == 1 ? 0 : c)) * length + (length == 1 ? 0 : t)];
  }
  [[nodiscard]] Tensor with(const Function& value) const {
    return {batch, channels, length, value};
  }

  int64_t batch;
  int64_t channels;
  int64_t length;
  Values values;
};

double entry(const Values& values, int64_t channel, double absent) {
  return values.empty() ? absent : values[values.size() == 1 ? 0 : channel];
}

Tensor activate(const Tensor& x, Activation activation, const Inputs& own) {
  return x.with([&](int64_t n, int64_t c, int64_t t) {
    return pass::exact_value(activation, x(n, c, t), entry(own.weight, c, 0),
                             entry(own.beta, c, 0));
  });
}

Tensor normalize(const Tensor& x, const Graph::Normalize& norm, const Inputs& own) {
  struct Sums {
    double count, values, squares;
  };
  std::map<std::pair<int64_t, int64_t>, Sums> all_sums;
  const auto sums_of = [&](int64_t n, int64_t c, int64_t t) -> Sums& {
    return all_sums[{n, norm.statistics == Statistics::group ? c / (x.channels / norm.groups) : t}];
  };
  const Tensor counted = x.with([&](int64_t n, int64_t c, int64_t t) {
    const double value = x(n, c, t);
    Sums& sums = sums_of(n, c, t);
    sums = {sums.count + 1, sums.values + value, sums.squares + value * value};
    return value;
  });
  return x.with([&](int64_t n, int64_t c, int64_t t) {
    double value = counted(n, c, t);
    if (norm.statistics == Statistics::running) {
      value = (value - own.running_mean[c]) / std::sqrt(own.running_var[c] + norm.eps);
    } else if (norm.statistics != Statistics::none) {
      const Sums& sums = sums_of(n, c, t);
      const double mean = sums.values / sums.count;
      value = (value - mean) / std::sqrt(sums.squares / sums.count - mean * mean + norm.eps);
    }
    return value * entry(own.gamma, c, 1) + entry(own.beta, c, 0);
  });
}

/// One output of a layer's convolution.
double convolve(const Tensor& x, const Layer& layer, const Values& weight, int64_t n, int64_t o,
                int64_t t) {
  const bool is_depthwise = layer.form == Layer::Form::depthwise;
  double sum = 0;
  for (int64_t j = 0; j < layer.kernel_size; ++j) {
    int64_t position = t * layer.stride + j * layer.dilation - layer.pad_left;
    if (layer.form == Layer::Form::transposed) {
      position = t + layer.pad_left - j;
      position = position % layer.stride == 0 ? position / layer.stride : -1;
    }
    if (position < 0 || position >= x.length) continue;
    for (int64_t i = is_depthwise ? o : 0; i < (is_depthwise ? o + 1 : x.channels); ++i) {
      int64_t filter = is_depthwise ? o : o * layer.in_channels + i;
      if (layer.form == Layer::Form::transposed) filter = i * layer.out_channels + o;
      sum += weight[filter * layer.kernel_size + j] * x(n, i, position);
    }
  }
  return sum;
}

/// Gives a node's tensor.
struct Evaluator {
  const std::vector<Tensor>& tensors;
  std::span<const Values> inputs;
  std::span<const Inputs> weights;
  // Of the node at hand:
  int64_t batch = 0;
  int64_t channels = 0;
  int64_t length = 0;

  Tensor operator()(const Graph::Input& /*input*/) {
    const Values& values = take(inputs);
    return make(
        [&](int64_t n, int64_t c, int64_t t) { return values[(n * channels + c) * length + t]; });
  }
  Tensor operator()(const Graph::Conv& conv) {
    const Layer& layer = conv.layer;
    const Inputs& own = take(weights);
    Tensor x = tensors[conv.x];
    if (layer.norm != Norm::none) x = normalize(x, {.eps = layer.eps}, own);
    x = activate(x, layer.pre, {});
    return make([&](int64_t n, int64_t c, int64_t t) {
      const double sum = convolve(x, layer, own.weight, n, c, t) + entry(own.bias, c, 0);
      const double residual = conv.residual ? tensors[*conv.residual](n, c, t) : 0;
      return pass::exact_value(layer.post, pass::exact_value(layer.mid, sum) + residual);
    });
  }
  Tensor operator()(const Graph::Sum& sum) const {
    return make([&](auto... at) { return tensors[sum.first](at...) + tensors[sum.second](at...); });
  }
  Tensor operator()(const Graph::Product& product) const {
    return make(
        [&](auto... at) { return tensors[product.first](at...) * tensors[product.second](at...); });
  }
  Tensor operator()(const Graph::Crop& crop) const {
    return make(
        [&](int64_t n, int64_t c, int64_t t) { return tensors[crop.x](n, c, t + crop.left); });
  }
  Tensor operator()(const Graph::Channels& part) const {
    return make(
        [&](int64_t n, int64_t c, int64_t t) { return tensors[part.x](n, c + part.first, t); });
  }
  Tensor operator()(const Graph::Pad& pad) const {
    using Mode = Graph::Pad::Mode;
    const Tensor& x = tensors[pad.x];
    const int64_t last = x.length - 1;
    return make([&](int64_t n, int64_t c, int64_t t) {
      t -= pad.left;
      if (pad.mode == Mode::reflect) t = last - std::abs(last - std::abs(t));
      if (pad.mode == Mode::replicate) t = std::clamp<int64_t>(t, 0, last);
      if (pad.mode == Mode::circular) t = (t + x.length) % x.length;
      return t < 0 || t > last ? 0 : x(n, c, t);
    });
  }
  Tensor operator()(const Graph::Scale& scale) const {
    return make([&](auto... at) { return tensors[scale.x](at...) * scale.factor + scale.offset; });
  }
  Tensor operator()(const Graph::Activate& node) {
    const bool has_weights = pass::has_weights(node.activation.kind);
    return activate(tensors[node.x], node.activation, has_weights ? take(weights) : Inputs{});
  }
  Tensor operator()(const Graph::Normalize& norm) {
    return normalize(tensors[norm.x], norm, take(weights));
  }
  Tensor operator()(const Graph::Softmax& softmax) const {
    const Tensor& x = tensors[softmax.x];
    return make([&](int64_t n, int64_t c, int64_t t) {
      double sum = 0;
      for (int64_t other = 0; other < channels; ++other)
        sum += std::exp(x(n, other, t) - x(n, c, t));
      return softmax.is_log ? -std::log(sum) : 1 / sum;
    });
  }

  [[nodiscard]] Tensor make(const Function& value) const {
    return {batch, channels, length, value};
  }

  template <class Item>
  static const Item& take(std::span<const Item>& items) {
    return std::exchange(items, items.subspan(1)).front();
  }
};

}  // namespace

std::vector<Values> evaluate(const Graph& graph, const NetworkShape& shape,
                             std::span<const Values> inputs, std::span<const Inputs> weights) {
  const std::vector<int64_t> channels = graph::check_nodes(graph);
  const std::vector<int64_t> lengths = graph::measure_lengths(graph.nodes, channels, shape.lengths);
  std::vector<Tensor> tensors;
  std::vector<Values> values;
  Evaluator evaluator{tensors, inputs, weights, shape.batch};
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    evaluator.channels = channels[i];
    evaluator.length = lengths[i];
    tensors.push_back(std::visit(evaluator, graph.nodes[i]));
    values.push_back(tensors.back().values);
  }
  return values;
}

}  // namespace atrous::reference
