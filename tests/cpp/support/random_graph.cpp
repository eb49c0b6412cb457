#include "support/random_graph.hpp"

#include <algorithm>

#include "graph/nodes.hpp"

namespace atrous::test {
namespace {

class GraphDrawer {
 public:
  GraphDrawer(Random& random, GraphLimits limits)
      : random_(random),
        narrow_(random.between(1, limits.channels)),
        wide_(random.between(narrow_, limits.channels)),
        unit_(random.pick({1, 1, 2, 5})),
        has_all_nodes_(limits.has_all_nodes),
        suits_chains_(limits.suits_chains) {
    const int64_t length = random.between(1, random.pick({int64_t{20}, limits.length}));
    for (int i = random.pick({1, 1, 2}); i > 0; --i) {
      const int64_t channels = random.pick({narrow_, wide_});
      add(Graph::Input{channels}, channels, length);
      result_.lengths.push_back(length);
    }
  }

  SizedGraph draw() {
    for (int64_t i = random_.between(0, 12); i > 0; --i) {
      const int x = random_.between(0, 4) > 0 ? last() : any();
      const auto [channels, length] = shapes_[x];
      if (const int64_t kind = random_.between(0, 9); kind == 0) {
        crop(x, random_.between(0, (length - 1) / 2), random_.between(0, (length - 1) / 2));
      } else if (kind == 1) {
        add(Graph::Sum{x, partner(channels, length).value_or(x)}, channels, length);
      } else if (suits_chains_ && kind < 6) {
        add_chained_step(x);
      } else if (has_all_nodes_ && kind < 7) {
        add_step(x);
      } else {
        add_layer(x);
      }
    }
    result_.graph.outputs = {last()};
    while (random_.between(0, 2) == 0) result_.graph.outputs.push_back(any());
    return result_;
  }

 private:
  [[nodiscard]] int last() const { return static_cast<int>(shapes_.size()) - 1; }
  int any() { return static_cast<int>(random_.between(0, last())); }

  int add(const Graph::Node& node, int64_t channels, int64_t length) {
    shapes_.push_back({channels, length});
    return result_.graph.add(node);
  }

  int crop(int x, int64_t left, int64_t right) {
    return add(Graph::Crop{x, left, right}, shapes_[x].channels, shapes_[x].length - left - right);
  }

  /// A recent tensor, cropped to this shape.
  std::optional<int> partner(int64_t channels, int64_t length) {
    for (int x = last(); x >= 0; --x) {
      const int64_t spare = shapes_[x].length - length;
      if (shapes_[x].channels != channels || spare < 0 || random_.between(0, 2) == 0) continue;
      const int64_t left = random_.pick({spare / 2, spare, random_.between(0, spare)});
      return spare == 0 ? x : crop(x, left, spare - left);
    }
    return std::nullopt;
  }

  void add_layer(int x) {
    const auto [channels, length] = shapes_[x];
    Layer layer{.in_channels = channels,
                .out_channels = random_.pick({narrow_, wide_, channels}),
                .kernel_size = random_.pick({1, 1, 2, 3, 3, 4, 7, 11}),
                .dilation = unit_ * random_.pick({1, 1, 1, 2, 3}),
                .norm = random_.pick({Norm::none, Norm::running})};
    const int64_t span = graph::span_of(layer);
    layer.pad_left = random_.pick({span / 2, span / 2, span, random_.between(0, span + 30)});
    layer.pad_right = random_.between(0, 3) > 0 ? std::max<int64_t>(span - layer.pad_left, 0)
                                                : random_.between(0, span + 30);
    if (random_.between(0, 5) == 0) layer.pad_left = layer.pad_right = 0;
    if (length + layer.pad_left + layer.pad_right <= span) layer.pad_left = span;
    for (Activation* activation : {&layer.pre, &layer.mid, &layer.post}) {
      *activation = Activation::leaky_relu(random_.pick({1.F, 1.F, 1.F, 0.F, 0.1F, 1.5F}));
    }
    if (has_all_nodes_) vary(layer, length);
    const int64_t pads = layer.pad_left + layer.pad_right;
    const int64_t out_length = layer.form == Layer::Form::transposed
                                   ? (length - 1) * layer.stride + layer.kernel_size - pads
                                   : (length + pads - span - 1) / layer.stride + 1;
    const auto residual = random_.coin() ? partner(layer.out_channels, out_length) : std::nullopt;
    add(Graph::Conv{layer, x, residual}, layer.out_channels, out_length);
  }

  void vary(Layer& layer, int64_t length) {
    using Form = Layer::Form;
    layer.form = random_.pick({Form::dense, Form::dense, Form::transposed, Form::depthwise});
    layer.stride = random_.pick({1, 1, 2, 3, 4});
    if (suits_chains_ && random_.between(0, 9) > 0) {
      layer.form = Form::dense;
      layer.stride = 1;
    }
    if (random_.coin()) layer.pre = layer.mid = layer.post = {};
    for (Activation* activation : {&layer.pre, &layer.mid, &layer.post}) {
      if (random_.between(0, 9) == 0) *activation = any_activation(Activation::Kind::sigmoid);
    }
    if (layer.form == Form::depthwise) layer.out_channels = layer.in_channels;
    if (layer.form != Form::transposed) return;
    layer.dilation = 1;
    layer.stride = std::min({layer.stride, layer.kernel_size, 1 + 500 / length});
    const int64_t most = std::min<int64_t>(12, (length - 1) * layer.stride + layer.kernel_size - 1);
    layer.pad_left = random_.between(0, most);
    layer.pad_right = random_.between(0, most - layer.pad_left);
  }

  Activation any_activation(Activation::Kind last_kind) {
    const int64_t kind = random_.coin() ? 0 : random_.between(0, static_cast<int>(last_kind));
    return {static_cast<Activation::Kind>(kind), random_.pick({0.F, 0.3F})};
  }

  void add_step(int x) {
    const auto [channels, length] = shapes_[x];
    const int64_t kind = random_.between(0, 9);
    if (kind == 0) {
      const int64_t first = random_.between(0, channels - 1);
      const int64_t count = random_.between(1, channels - first);
      add(Graph::Channels{x, first, count}, count, length);
    } else if (kind == 1) {
      const int64_t most = std::min<int64_t>(length - 1, 9);
      const Graph::Pad pad{x, random_.between(0, most), random_.between(0, most),
                           static_cast<Graph::Pad::Mode>(random_.between(0, 3))};
      add_layer(add(pad, channels, length + pad.left + pad.right));
    } else {
      add(pointwise_node(x), channels, length);
    }
  }

  void add_chained_step(int x) {
    const auto [channels, length] = shapes_[x];
    Graph::Node node = Graph::Activate{x, any_activation(Activation::Kind::snake), random_.coin()};
    const int64_t kind = random_.between(0, 6);
    if (kind == 0) node = Graph::Scale{x, -0.7F, random_.pick({0.F, 0.5F})};
    if (kind == 1) node = Graph::Normalize{x};
    // Any input has a mask, and so has a result, which a chain must leave to another.
    if (const int source = random_.pick({0, 0, any()}); kind == 2 || kind == 3) {
      const int64_t spare = shapes_[source].length - length;
      if (spare < 0) return;
      const int64_t left = random_.between(0, spare);
      const int channel =
          add(Graph::Channels{source, shapes_[source].channels - 1, 1}, 1, length + spare);
      node = Graph::Product{x, crop(channel, left, spare - left)};
    }
    add(node, channels, length);
  }

  Graph::Node pointwise_node(int x) {
    using graph::Statistics;
    const auto [channels, length] = shapes_[x];
    const int64_t kind = random_.between(0, 8);
    if (kind == 0) return Graph::Scale{x, -0.7F, random_.pick({0.F, 0.5F})};
    if (kind == 1) return Graph::Softmax{x, random_.coin()};
    if (kind < 4) {
      int other = partner(channels, random_.pick({length, length, int64_t{1}})).value_or(x);
      if (random_.coin()) other = add(Graph::Channels{other, 0, 1}, 1, shapes_[other].length);
      if (kind == 2) return Graph::Sum{other, x};
      return Graph::Product{x, add(Graph::Activate{other, {Activation::Kind::tanh}},
                                   shapes_[other].channels, shapes_[other].length)};
    }
    if (kind < 7)
      return Graph::Activate{x, any_activation(Activation::Kind::snake), random_.coin()};
    // A large eps keeps the variance of a few values from magnifying their errors.
    return Graph::Normalize{
        x,
        random_.pick({Statistics::none, Statistics::running, Statistics::running, Statistics::group,
                      Statistics::position}),
        random_.pick({int64_t{1}, channels}), 0.5};
  }

  Random& random_;
  int64_t narrow_;
  int64_t wide_;
  int64_t unit_;
  bool has_all_nodes_;
  bool suits_chains_;
  SizedGraph result_;
  std::vector<Schedule::OutputShape> shapes_;
};

}  // namespace

SizedGraph random_graph(Random& random, GraphLimits limits) {
  return GraphDrawer(random, limits).draw();
}

}  // namespace atrous::test
