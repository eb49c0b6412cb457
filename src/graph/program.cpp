#include "graph/program.hpp"

#include <algorithm>
#include <utility>

#include "graph/refuse.hpp"
#include "validate.hpp"

namespace atrous::graph {
namespace {

/// Checks each node against those before it, and adds it to a program.
class Reader {
 public:
  explicit Reader(Program& program) : program_(program) {}

  void operator()(const Graph::Input& input) {
    if (input.channels < 1) refuse("an input needs at least 1 channel, but has ", input.channels);
    validate(problem_of({.in_channels = input.channels, .out_channels = 1}, 1));
    program_.inputs.push_back(next_tensor());
    define({next_tensor()}, input.channels);
  }

  void operator()(const Graph::Conv& conv) {
    const Layer& layer = conv.layer;
    if (layer.norm != Norm::none && layer.norm != Norm::running) {
      refuse("a network takes only Norm::none and Norm::running");
    }
    validate_layer(layer);
    Operation operation{.layer = static_cast<int>(program_.layers.size()),
                        .x = operand("x", conv.x, layer.in_channels),
                        .addend = {},
                        .result = next_tensor()};
    if (conv.residual) {
      operation.addend = operand("the residual", *conv.residual, layer.out_channels);
    }
    program_.layers.push_back(layer);
    program_.operations.push_back(operation);
    define({next_tensor()}, layer.out_channels);
  }

  void operator()(const Graph::Sum& sum) {
    const View first = view_of(sum.first);
    const int64_t channels = program_.channels[first.tensor];
    program_.operations.push_back({.layer = {},
                                   .x = first,
                                   .addend = operand("the second term", sum.second, channels),
                                   .result = next_tensor()});
    define({next_tensor()}, channels);
  }

  void operator()(const Graph::Crop& crop) {
    const View x = view_of(crop.x);
    if (std::min(crop.left, crop.right) < 0 || crop.left > max_length - x.left ||
        crop.right > max_length - x.right) {
      refuse("a crop must be 0 to ", max_length, " a side, but is ", crop.left, " and ",
             crop.right);
    }
    define({x.tensor, x.left + crop.left, x.right + crop.right}, program_.channels[x.tensor]);
  }

  [[nodiscard]] View view_of(int tensor) const {
    if (tensor < 0 || tensor >= next_tensor()) refuse("tensor ", tensor, " does not exist yet");
    return views_[tensor];
  }

 private:
  /// At a length that any valid kernel fits.
  static void validate_layer(const Layer& layer) {
    const bool is_short =
        static_cast<double>(layer.kernel_size) * static_cast<double>(layer.dilation) < max_length;
    if (!is_short) {
      refuse("a kernel of size ", layer.kernel_size, " and dilation ", layer.dilation,
             " is too long");
    }
    validate(problem_of(layer, max_length));
  }

  [[nodiscard]] int next_tensor() const { return static_cast<int>(views_.size()); }

  [[nodiscard]] View operand(const char* name, int tensor, int64_t channels) const {
    const View view = view_of(tensor);
    if (program_.channels[tensor] != channels) {
      refuse(name, " has ", program_.channels[tensor], " channels, but must have ", channels);
    }
    return view;
  }

  void define(View view, int64_t channels) {
    views_.push_back(view);
    program_.channels.push_back(channels);
  }

  Program& program_;
  std::vector<View> views_;
};

/// Returns how often each tensor is read after that.
std::vector<int> drop_unused(Program& program) {
  std::vector<int> reads(program.nodes.size());
  for (const View& output : program.outputs) ++reads[output.tensor];
  std::for_each(program.operations.rbegin(), program.operations.rend(), [&](const Operation& op) {
    if (reads[op.result] > 0) op.for_each_operand([&](View view) { ++reads[view.tensor]; });
  });
  std::erase_if(program.operations, [&](const Operation& op) { return reads[op.result] == 0; });
  return reads;
}

/// A layer that only a sum reads takes the sum's place, with the other term as its residual.
void fold_sums(Program& program, const std::vector<int>& reads) {
  std::vector<std::optional<Operation>> open_layers(program.nodes.size());
  std::vector<bool> has_moved(program.nodes.size());
  for (Operation& operation : program.operations) {
    if (operation.layer) {
      const bool takes_residual =
          !operation.addend && program.layers[*operation.layer].post.is_identity();
      if (takes_residual && reads[operation.result] == 1) open_layers[operation.result] = operation;
      continue;
    }
    // The later term goes first, as it has the shorter way to move.
    View term = operation.x;
    View other = operation.addend.value_or(term);
    if (term.tensor < other.tensor) std::swap(term, other);
    for (int attempt = 0; attempt < 2; ++attempt, std::swap(term, other)) {
      const std::optional<Operation>& open = open_layers[term.tensor];
      if (!open || term.left != 0 || term.right != 0) continue;
      operation = {.layer = open->layer, .x = open->x, .addend = other, .result = operation.result};
      has_moved[term.tensor] = true;
      break;
    }
  }
  std::erase_if(program.operations, [&](const Operation& op) { return has_moved[op.result]; });
}

std::vector<int> find_last_readers(const Program& program) {
  std::vector<int> last(program.nodes.size());
  const int count = static_cast<int>(program.operations.size());
  for (int i = 0; i < count; ++i) {
    program.operations[i].for_each_operand([&](View view) { last[view.tensor] = i; });
  }
  for (const View& output : program.outputs) last[output.tensor] = count;
  return last;
}

}  // namespace

Program::Program(const Graph& graph) : nodes(graph.nodes) {
  Reader reader(*this);
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    check_part("node", i, [&] { std::visit(reader, nodes[i]); });
  }
  if (graph.outputs.empty()) refuse("the graph has no outputs");
  for (std::size_t i = 0; i < graph.outputs.size(); ++i) {
    check_part("output", i, [&] { outputs.push_back(reader.view_of(graph.outputs[i])); });
  }
  fold_sums(*this, drop_unused(*this));
  last_readers = find_last_readers(*this);
  chain_options = list_chain_options(*this);
}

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

}  // namespace atrous::graph
