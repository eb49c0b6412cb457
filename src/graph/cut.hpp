#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "graph/program.hpp"
#include "graph/ranges.hpp"
#include "plan/chain_job.hpp"

namespace atrous::graph {

struct ChainTiling {
  int stride = 1;
  int own_cells = 0;  ///< Of each tile.
  /// Each half of the batch gets a launch. Then the launch before one is never what it waits for,
  /// and multiprocessors do not idle while the last tiles finish.
  bool is_halved = false;
};

/// Consecutive operations that one launch runs: a chain, or one operation alone.
struct Segment {
  int first = 0;
  int count = 1;
  std::optional<ChainTiling> tiling{};
};

std::vector<Segment> each_alone(const Program& program);

struct ChainCost;

/// In cycles.
struct LaunchCosts {
  std::function<float(int operation)> alone;
  std::function<ChainCost(const ChainOption&)> chained;
};

struct Cut {
  std::vector<Segment> segments;
  float cycles;
};

/// The cut into chains and single operations that a cost model finds fastest.
Cut cut(const Program& program, const Ranges& ranges, const NetworkShape& shape,
        chain::Machine machine);
Cut cut(const Program& program, const LaunchCosts& costs);

}  // namespace atrous::graph
