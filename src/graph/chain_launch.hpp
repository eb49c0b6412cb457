#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "graph/cut.hpp"
#include "plan/chain_job.hpp"

namespace atrous::graph {

struct PointwiseSource {
  const Step* step;
  int64_t first_position;  ///< Of a mask, at the first tile's first cell.
};

/// A chain for one shape. Its job lacks what each call gives: the signals, with their layouts and
/// first stored positions, and the weights.
struct ChainLaunch {
  ChainLaunch(const Program& program, const Ranges& ranges, const NetworkShape& shape,
              const Segment& segment, ChainTiling tiling);

  chain::Job job;
  std::array<int, chain::max_transfers> tensors{};  ///< Of each transfer.
  std::vector<PointwiseSource> pointwise;           ///< Of each of the job's.
  int packed_bytes = 0;
  bool is_halved;
};

/// Whether 32 bits hold the cells and the tiles of any chain.
bool fits_chains(const Program& program, const Ranges& ranges, const NetworkShape& shape);

}  // namespace atrous::graph
