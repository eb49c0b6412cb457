// The names that a saved network gives to a graph's nodes, fields and choices. They are a stored
// format. Reading and writing both go through `list_fields`, so they cannot disagree.
#pragma once

#include <array>
#include <string_view>

#include "atrous/engine.hpp"

namespace atrous::engine {

template <class... Names>
constexpr auto names(Names... list) {
  return std::array<std::string_view, sizeof...(Names)>{list...};
}

inline constexpr auto node_names = names("input", "conv", "sum", "crop", "product", "channels",
                                         "pad", "scale", "activate", "normalize", "softmax");
static_assert(node_names.size() == std::variant_size_v<Graph::Node>);

constexpr auto names_of(DataType) { return names("F32", "F16", "BF16"); }
constexpr auto names_of(Engine::Layout) { return names("NCL", "NLC", "NL"); }
constexpr auto names_of(Norm) { return names("none", "running", "batch"); }
constexpr auto names_of(Layer::Form) { return names("dense", "transposed", "depthwise"); }
constexpr auto names_of(Graph::Pad::Mode) {
  return names("zeros", "reflect", "replicate", "circular");
}
constexpr auto names_of(Graph::Normalize::Statistics) {
  return names("none", "running", "batch", "group", "position");
}
constexpr auto names_of(Activation::Kind) {
  return names("leaky_relu", "gelu", "gelu_tanh", "silu", "elu", "tanh", "sigmoid", "prelu",
               "snake");
}

// The structured bindings stop compiling when a struct gains a field that is not listed.

void list_fields(Engine::Format& format, auto& field) {
  auto& [type, input, output] = format;
  field("dtype", type);
  field("input_layout", input);
  field("output_layout", output);
}

void list_fields(Activation& activation, auto& field) {
  auto& [kind, slope] = activation;
  field("kind", kind);
  field("parameter", slope);
}

void list_fields(Graph::Input& node, auto& field) {
  auto& [channels] = node;
  field("channels", channels);
}

void list_fields(Graph::Conv& node, auto& field) {
  auto& [layer, x, residual] = node;
  auto& [in_channels, out_channels, kernel_size, dilation, pad_left, pad_right, norm, eps, pre, mid,
         post, stride, form] = layer;
  field("x", x);
  field("residual", residual);
  field("form", form);
  field("in_channels", in_channels);
  field("out_channels", out_channels);
  field("kernel_size", kernel_size);
  field("dilation", dilation);
  field("stride", stride);
  field("pad_left", pad_left);
  field("pad_right", pad_right);
  field("norm", norm);
  field("eps", eps);
  field("pre", pre);
  field("mid", mid);
  field("post", post);
}

template <class Pair>
  requires std::same_as<Pair, Graph::Sum> || std::same_as<Pair, Graph::Product>
void list_fields(Pair& node, auto& field) {
  auto& [first, second] = node;
  field("first", first);
  field("second", second);
}

void list_fields(Graph::Crop& node, auto& field) {
  auto& [x, left, right] = node;
  field("x", x);
  field("left", left);
  field("right", right);
}

void list_fields(Graph::Channels& node, auto& field) {
  auto& [x, first, count] = node;
  field("x", x);
  field("first", first);
  field("count", count);
}

void list_fields(Graph::Pad& node, auto& field) {
  auto& [x, left, right, mode] = node;
  field("x", x);
  field("left", left);
  field("right", right);
  field("mode", mode);
}

void list_fields(Graph::Scale& node, auto& field) {
  auto& [x, factor, offset] = node;
  field("x", x);
  field("factor", factor);
  field("offset", offset);
}

void list_fields(Graph::Activate& node, auto& field) {
  auto& [x, activation, shares_weights] = node;
  field("x", x);
  field("activation", activation);
  field("shares_weights", shares_weights);
}

void list_fields(Graph::Normalize& node, auto& field) {
  auto& [x, statistics, groups, eps] = node;
  field("x", x);
  field("statistics", statistics);
  field("groups", groups);
  field("eps", eps);
}

void list_fields(Graph::Softmax& node, auto& field) {
  auto& [x, is_log] = node;
  field("x", x);
  field("is_log", is_log);
}

}  // namespace atrous::engine
