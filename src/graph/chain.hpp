// Consecutive layers as a chain: what stays in registers, and how far each result must reach.
// None of this depends on a length.
#pragma once

#include <optional>
#include <vector>

#include "graph/program.hpp"
#include "plan/chain_job.hpp"

namespace atrous::graph {

/// Where a tile needs a tensor, as the distances of both ends from those of the tile's own part.
struct Reach {
  int64_t left = 0;
  int64_t right = 0;

  bool operator==(const Reach&) const = default;
};

/// A chain has one row of coordinates. Position t of a tensor lies at t - origin.
struct Link {
  chain::Moves moves;
  chain::Form form = chain::Form::plain;
  bool loads_residual = false;
  bool is_stored = false;
  int64_t origin = 0;  ///< Of the result.
  int64_t operand_origin = 0;
  int64_t shift = 0;  ///< From a result to its first tap.
  Reach reach;
};

struct Chain {
  int first = 0;  ///< Its first operation, whose operand has origin 0.
  std::vector<Link> links;
  int fold = 1;
  int64_t largest_stride = 1;
  Reach source_reach;
  Reach reach;  ///< Of all its tensors.

  /// Folded taps meet one more cell on each side, with a zero weight.
  [[nodiscard]] int64_t cells_before(int stride) const { return -reach.left / stride + fold - 1; }
  [[nodiscard]] int64_t halo_cells(int stride) const {
    return cells_before(stride) + reach.right / stride + fold - 1;
  }
};

/// Whether a layer takes float32 operands unrounded, even with TF32 allowed. No later layer dilutes
/// the rounding of a pointwise head, cuDNN does not round it, and it is little arithmetic.
bool is_exact(const Program& program, const Operation& operation);

/// Empty if the kernel cannot run these operations as one chain.
std::optional<Chain> make_chain(const Program& program, int first, int count);

}  // namespace atrous::graph
