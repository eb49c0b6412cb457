#include "graph/ranges.hpp"

#include "plan/arithmetic.hpp"

namespace atrous::graph {
namespace {

/// Layers read whole multiples of this, so that a result and its residual are aligned alike.
constexpr int64_t aligned_positions = 8;

/// Whether a pass can run on any range of positions.
bool is_local(const Operation& operation) {
  return (operation.is_pointwise() || operation.ending<Pass::Softmax>() != nullptr) &&
         !operation.pass.has_position_norm();
}

std::vector<int64_t> measure(const Program& program, std::span<const int64_t> input_lengths) {
  const std::vector<int64_t> of_nodes =
      measure_lengths(program.graph.nodes, program.node_channels, input_lengths);
  std::vector<int64_t> lengths;
  lengths.reserve(program.lengths.size());
  for (const auto [node, extra] : program.lengths) lengths.push_back(of_nodes[node] + extra);
  return lengths;
}

}  // namespace

Ranges::Ranges(const Program& program, std::span<const int64_t> input_lengths, double whole_share)
    : lengths_(measure(program, input_lengths)), needed_(lengths_.size()) {
  for (const View& output : program.outputs) need(output.tensor, extent(output));
  for (auto it = program.operations.rbegin(); it != program.operations.rend(); ++it) {
    if (it->layer) {
      push_back_through(program.layers[*it->layer], *it, whole_share);
    } else {
      push_back_through_pass(*it);
    }
    const auto need_at_results = [&](const std::optional<View>& view) {
      if (view) need(view->tensor, needed(it->result).moved(view->left));
    };
    need_at_results(it->addend);
    for (const Step& step : it->chained.mid) need_at_results(step.operand);
    for (const Step& step : it->chained.post) need_at_results(step.operand);
  }
}

void Ranges::push_back_through_pass(const Operation& operation) {
  if (const auto* const wide = operation.ending<Pass::Wide>();
      wide != nullptr && wide->layer.form == Layer::Form::dense && wide->layer.stride == 1 &&
      wide->padding == pass::Padding::zeros) {
    return push_back_through(wide->layer, operation, 1);
  }
  if (!is_local(operation)) {
    needed_[operation.result] = extent({operation.result});
    return operation.for_each_operand([&](View view) { need(view.tensor, extent(view)); });
  }
  operation.for_each_operand([&](View view) {
    const Range all = extent(view);
    need(view.tensor, all.size() == 1 ? all : needed(operation.result).moved(view.left));
  });
}

void Ranges::push_back_through(const Layer& layer, const Operation& operation, double whole_share) {
  const Range x = extent(operation.x);
  Range& outputs = needed_[operation.result];
  const Range all = extent({operation.result});
  const double share = static_cast<double>(outputs.size()) / static_cast<double>(all.size());
  // A norm with batch statistics measures what its layer reads.
  if (layer.norm == Norm::batch || (operation.addend && share > whole_share)) outputs = all;
  // The kernels need some input, so outputs that see only padding extend to one that sees more.
  outputs.first = std::min(outputs.first, x.size() - 1 + layer.pad_left);
  outputs.end = std::max(outputs.end, layer.pad_left - span_of(layer) + 1);

  const Range read = intersection(window(layer, operation), x);
  const Range aligned{read.first - read.first % aligned_positions,
                      round_up(read.end, aligned_positions)};
  need(operation.x.tensor, intersection(aligned, x));
  for (const Step& step : operation.chained.pre) {
    if (const auto& mask = step.operand) need(mask->tensor, read.moved(mask->left - x.first));
  }
}

}  // namespace atrous::graph
