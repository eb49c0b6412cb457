#pragma once

#include <cstdint>
#include <vector>

namespace atrous::graph {

struct Program;

/// A chain at one stride, reduced to what its cost depends on. Options are listed once for a
/// network, so that choosing among them for a shape is quick.
struct ChainOption {
  int first = 0;
  int count = 0;
  int fold = 1;
  int stride = 1;
  int halo_cells = 0;
  int fills = 0;             ///< Of the ring, at most.
  int instructions = 0;      ///< Matrix instructions of all steps.
  int heads = 0;             ///< Steps that are stacked or exact.
  int gates = 0;             ///< Activations whose gates are recorded or replayed.
  int pointwise = 0;         ///< Operations of all steps.
  float extra_cells = 0;     ///< That they cover beyond the tile's own, on average.
  std::uint16_t loads = 0;   ///< A bit for each step that loads its residual.
  std::uint16_t stores = 0;  ///< A bit for each step whose result is stored.
};

/// In the order of their first operations.
std::vector<ChainOption> list_chain_options(const Program& program);

}  // namespace atrous::graph
