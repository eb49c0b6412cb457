// What a batch of substitutions computes of each tensor, and what it copies from the reference.
#pragma once

#include <span>
#include <vector>

#include "engine/segments.hpp"
#include "engine_kernels.hpp"

namespace atrous::engine {

/// Whether the segments' patched layers run as such.
enum class Patching : bool { off, on };

/// It takes changes in the order of their positions.
class Coverer {
 public:
  /// Each operation starts alone. A window of 0 is the whole output.
  Coverer(const Geometry& geometry, Lengths lengths, int64_t window, Device device);

  /// Takes the segments that are fastest for a batch of changes like this one.
  void form_chains(const Change& typical, const NetworkShape& shape, chain::Machine machine);

  [[nodiscard]] const Geometry& geometry() const { return geometry_; }
  [[nodiscard]] const Lengths& lengths() const { return lengths_; }
  [[nodiscard]] const Segments& segments() const { return segments_; }

  /// The outputs that their windows hold, or the nearest one.
  [[nodiscard]] Range outputs_of(std::span<const Change> changes) const;
  /// How many of the first ones make the best batch.
  [[nodiscard]] std::size_t best_count(std::span<const Change> changes) const;
  [[nodiscard]] Cover cover(std::span<const Change> changes,
                            Patching patching = Patching::on) const;
  [[nodiscard]] int64_t shift_of(const Change& change, const Change& last) const {
    return change.position / geometry_.period - last.position / geometry_.period;
  }

 private:
  [[nodiscard]] Cover cover(Lengths lengths, const TensorRanges& changed, Range outputs,
                            Patching patching) const;
  [[nodiscard]] Cover shifted_cover(std::span<const Change> changes, Patching patching) const;
  [[nodiscard]] bool reads_padding(const Cover& shifted, const TensorRanges& changed,
                                   std::span<const Change> changes) const;

  const Geometry& geometry_;
  Lengths lengths_;
  int64_t window_;
  Segments segments_;
  double element_cost_;
  std::vector<double> position_costs_;  // Of each operation.
  double batch_cost_ = 0;
};

}  // namespace atrous::engine
