// Estimates of what launches take on an H100, in cycles.
#pragma once

#include <limits>

#include "graph/cut.hpp"

namespace atrous::graph {

inline constexpr float never = std::numeric_limits<float>::infinity();

struct ChainCost {
  ChainTiling tiling{};
  float cycles = never;  ///< With interleaved tensors at both ends.
  // What planar ones add.
  float planar_input = 0;
  float planar_output = 0;
};

class CostModel {
 public:
  /// Of all chains' weights, once a call.
  static constexpr float packing = 8000;

  CostModel(const Program& program, const Ranges& ranges, const NetworkShape& shape,
            chain::Machine machine);

  [[nodiscard]] float alone(const Operation& operation) const;
  /// With the best of a few tilings.
  [[nodiscard]] ChainCost chained(const ChainOption& option) const;

 private:
  [[nodiscard]] float of_pass(const Operation& operation) const;
  [[nodiscard]] float share_of(int tensor) const;
  [[nodiscard]] ChainCost of_tiles(const ChainOption& option, float cells, float per_class) const;

  const Program& program_;
  const Ranges& ranges_;
  float batch_;
  float element_bytes_;
  float multiprocessors_;
  float memory_rate_;
};

}  // namespace atrous::graph
