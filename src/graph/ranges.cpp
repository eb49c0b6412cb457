#include "graph/ranges.hpp"

#include "graph/refuse.hpp"
#include "plan/arithmetic.hpp"

namespace atrous::graph {
namespace {

/// Layers read whole multiples of this, so that a result and its residual are aligned alike.
constexpr int64_t aligned_positions = 8;

/// Gives a node's length.
struct Measurer {
  const std::vector<int64_t>& lengths;
  std::span<const int64_t> input_lengths;

  int64_t operator()(const Graph::Input& /*input*/) {
    const int64_t length = input_lengths.front();
    input_lengths = input_lengths.subspan(1);
    return length;
  }
  int64_t operator()(const Graph::Conv& conv) const {
    const int64_t padded = lengths[conv.x] + conv.layer.pad_left + conv.layer.pad_right;
    const int64_t span = span_of(conv.layer);
    if (padded <= span) {
      refuse("the padded length, ", padded, ", is less than the dilated kernel's span, ", span + 1);
    }
    if (conv.residual) expect_length("the residual", *conv.residual, padded - span);
    return padded - span;
  }
  int64_t operator()(const Graph::Sum& sum) const {
    expect_length("the second term", sum.second, lengths[sum.first]);
    return lengths[sum.first];
  }
  int64_t operator()(const Graph::Crop& crop) const {
    if (crop.left + crop.right >= lengths[crop.x]) {
      refuse("a crop of ", crop.left, " and ", crop.right, " leaves nothing of length ",
             lengths[crop.x]);
    }
    return lengths[crop.x] - crop.left - crop.right;
  }

  void expect_length(const char* name, int tensor, int64_t length) const {
    if (lengths[tensor] != length) {
      refuse(name, " has length ", lengths[tensor], ", but must have length ", length);
    }
  }
};

std::vector<int64_t> measure(const Program& program, std::span<const int64_t> input_lengths) {
  if (input_lengths.size() != program.inputs.size()) {
    refuse("the network has ", program.inputs.size(), " inputs, but the shape has ",
           input_lengths.size(), " lengths");
  }
  std::vector<int64_t> lengths(program.nodes.size());
  Measurer measurer{lengths, input_lengths};
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    check_part("node", i, [&] {
      lengths[i] = std::visit(measurer, program.nodes[i]);
      if (lengths[i] < 1 || lengths[i] > max_length) {
        refuse("a length must be 1 to ", max_length, ", but is ", lengths[i]);
      }
    });
  }
  return lengths;
}

}  // namespace

Ranges::Ranges(const Program& program, std::span<const int64_t> input_lengths)
    : lengths_(measure(program, input_lengths)), needed_(lengths_.size()) {
  for (const View& output : program.outputs) need(output.tensor, extent(output));
  for (auto it = program.operations.rbegin(); it != program.operations.rend(); ++it) {
    if (it->layer) {
      push_back_through(program.layers[*it->layer], *it);
    } else {
      need(it->x.tensor, needed(it->result).moved(it->x.left));
    }
    if (const auto& addend = it->addend) {
      need(addend->tensor, needed(it->result).moved(addend->left));
    }
  }
}

void Ranges::push_back_through(const Layer& layer, const Operation& operation) {
  // The kernels need some input, so outputs that see only padding extend to one that sees more.
  const Range x = extent(operation.x);
  Range& outputs = needed_[operation.result];
  outputs.first = std::min(outputs.first, x.size() - 1 + layer.pad_left);
  outputs.end = std::max(outputs.end, layer.pad_left - span_of(layer) + 1);

  const Range read = intersection(window(layer, operation), x);
  const Range aligned{read.first - read.first % aligned_positions,
                      round_up(read.end, aligned_positions)};
  need(operation.x.tensor, intersection(aligned, x));
}

}  // namespace atrous::graph
