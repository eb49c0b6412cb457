// What a batch of substitutions computes of each tensor, and what it copies from the reference: the
// network's values for the unchanged input.
#pragma once

#include <span>
#include <vector>

#include "engine/geometry.hpp"
#include "engine_kernels.hpp"

namespace atrous::engine {

/// Rough times in nanoseconds. They only steer choices that are all right.
struct Costs {
  double product;
  double byte;
  double launch;
  double weight;  ///< For each call of a layer.
  bool has_chains;
};

/// The ranges that all samples of a batch share. A change away from all padding is a moved copy of
/// any other, so each sample's ranges may lie a whole number of periods from these.
struct Cover {
  Lengths lengths;
  TensorRanges computed;
  TensorRanges held;
  bool is_shifted = false;
  double cost = 0;  ///< Of one sample.
};

/// Cuts a program into segments. Within one, layers compute all that the next ones read, so that
/// they can form chains. A tensor that leaves its segment is a *joint*: only its changed part is
/// computed, and the rest comes from the reference.
class Coverer {
 public:
  /// The cut suits this many changes like `typical`. A window of 0 is the whole output.
  Coverer(const Geometry& geometry, Lengths lengths, int64_t window, Costs costs, DataType type,
          const Change& typical, int64_t count);

  [[nodiscard]] const std::vector<int>& joints() const { return joints_; }
  /// The program, with no chain across segments.
  [[nodiscard]] graph::Program cut_program() const;
  /// The outputs that these changes' windows hold, or the nearest one.
  [[nodiscard]] Range outputs_of(std::span<const Change> changes) const;

  /// For a batch of the first few of these changes, which are in the order of their positions.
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
  void set_segments(std::vector<int> segments);
  [[nodiscard]] std::vector<int> cheapest_segments(const Cover& least, int64_t count) const;
  [[nodiscard]] double joint_cost(int tensor, Range computed, Range held) const;

  const Geometry& geometry_;
  Lengths lengths_;
  int64_t window_;
  Costs costs_;
  int element_bytes_;
  std::vector<double> position_costs_;  // Of each operation.
  double batch_cost_ = 0;
  std::vector<int> segments_;  // Of each operation.
  std::vector<int> makers_;    // The segment of each tensor.
  std::vector<bool> is_joint_;
  std::vector<int> joints_;
};

}  // namespace atrous::engine
