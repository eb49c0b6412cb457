// What a batch of substitutions computes of each tensor, and what it copies from the reference: the
// network's values for the unchanged input.
#pragma once

#include <span>
#include <vector>

#include "engine/geometry.hpp"
#include "engine_kernels.hpp"
#include "graph/cut.hpp"

namespace atrous::engine {

/// The ranges that all samples of a batch share. A change away from all padding is a moved copy of
/// any other, so each sample's ranges may lie a whole number of periods from these.
struct Cover {
  Lengths lengths;
  TensorRanges computed;  ///< Empty where the changes reach nothing that is needed.
  TensorRanges held;
  bool is_shifted = false;
  double cost = 0;  ///< Of one sample, in nanoseconds.
};

/// Cuts a program into segments: single operations, or chains, whose layers compute all that the
/// next ones read. A tensor that leaves its segment is a *joint*: only its changed part is
/// computed, and the rest comes from the reference.
class Coverer {
 public:
  /// Each operation starts alone. A window of 0 is the whole output.
  Coverer(const Geometry& geometry, Lengths lengths, int64_t window, Device device);

  /// Forms the chains that are fastest for a batch of changes like this one.
  void form_chains(const Change& typical, const NetworkShape& shape, chain::Machine machine);

  [[nodiscard]] const std::vector<int>& joints() const { return joints_; }
  /// The program, with no chain across segments.
  [[nodiscard]] graph::Program cut_program() const;

  // Changes are in the order of their positions.

  /// The outputs that their windows hold, or the nearest one.
  [[nodiscard]] Range outputs_of(std::span<const Change> changes) const;
  /// How many of the first ones make the best batch.
  [[nodiscard]] std::size_t best_count(std::span<const Change> changes) const;
  [[nodiscard]] Cover cover(std::span<const Change> changes) const;
  [[nodiscard]] int64_t shift_of(const Change& change, const Change& last) const {
    return change.position / geometry_.period - last.position / geometry_.period;
  }

 private:
  [[nodiscard]] Cover cover(Lengths lengths, const TensorRanges& changed, Range outputs) const;
  [[nodiscard]] Cover shifted_cover(std::span<const Change> changes) const;
  [[nodiscard]] bool reads_padding(const Cover& shifted, const TensorRanges& changed,
                                   std::span<const Change> changes) const;
  void set_segments(std::span<const graph::Segment> segments);

  const Geometry& geometry_;
  Lengths lengths_;
  int64_t window_;
  double element_cost_;
  std::vector<double> position_costs_;  // Of each operation.
  double batch_cost_ = 0;
  std::vector<int> segments_;  // Of each tensor's operation.
  std::vector<bool> is_joint_;
  std::vector<int> joints_;
};

}  // namespace atrous::engine
