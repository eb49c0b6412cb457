// A program whose operations each run on any range of positions, and how its positions relate.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "graph/access.hpp"

namespace atrous::engine {

using graph::Access;
using graph::Range;
using std::int64_t;

/// Something for each of a program's tensors.
using Lengths = std::vector<int64_t>;
using TensorRanges = std::vector<Range>;

struct Geometry {
  /// `node_lengths` as for a Program.
  explicit Geometry(const Graph& graph, std::span<const int64_t> node_lengths = {});

  [[nodiscard]] int input() const { return program->inputs.front(); }
  [[nodiscard]] graph::View output() const { return program->outputs.front(); }
  [[nodiscard]] int operations() const { return static_cast<int>(accesses.size()); }
  [[nodiscard]] int result_of(int operation) const { return program->operations[operation].result; }
  /// A table of moments has no history and no halo.
  [[nodiscard]] bool gives_table(int operation) const {
    return program->operations[operation].ending<graph::Pass::Measure>() != nullptr;
  }

  /// Throws if the length does not fit the graph.
  [[nodiscard]] Lengths lengths_for(int64_t input_length) const;
  /// The layer kernels need some input, so results that see only padding extend to one that sees
  /// more.
  [[nodiscard]] Range runnable(int operation, Range results, const Lengths& lengths) const;
  /// The positions of its tensor that an access reads for these results.
  static Range reads(const Access& access, Range results, const Lengths& lengths);

  /// What these positions of the output need of each tensor.
  [[nodiscard]] TensorRanges needed_for(Range outputs, const Lengths& lengths) const;
  /// What these positions of the input reach in each tensor.
  [[nodiscard]] TensorRanges reached_by(Range inputs, const Lengths& lengths) const;

  std::shared_ptr<const graph::Program> program;
  std::vector<std::vector<Access>> accesses;  ///< Of each operation. The first is that of its x.

  /// When the input moves by a period, each tensor moves by its rate. 0 if there is no such period.
  int64_t period = 0;
  std::vector<int64_t> rates;
};

constexpr int64_t length_of(graph::View view, const Lengths& lengths) {
  return lengths[view.tensor] - view.left - view.right;
}

/// The output position in the middle of those that an input position reaches, if no row had ends.
int64_t middle_of_reach(const Graph& graph, int64_t position);

}  // namespace atrous::engine
