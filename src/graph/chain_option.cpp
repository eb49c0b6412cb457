#include "graph/chain_option.hpp"

#include "graph/chain.hpp"

namespace atrous::graph {
namespace {

static_assert(chain::max_steps <= 16, "an option has a bit for each step");

ChainOption summarize(const Program& program, const Chain& chain, int stride) {
  ChainOption option{.first = chain.first,
                     .count = static_cast<int>(chain.links.size()),
                     .fold = chain.fold,
                     .stride = stride,
                     .halo_cells = static_cast<int>(chain.halo_cells(stride))};
  int64_t extra_cells = 0;
  for (int i = 0; i < option.count; ++i) {
    const Link& link = chain.links[i];
    const auto layout = chain::WeightLayout::of(
        program.layer_of(program.operations[chain.first + i]), chain.fold, stride, link.form);
    const int instructions = layout.instructions();
    option.fills += layout.fills(chain::max_slots);
    option.instructions += instructions;
    extra_cells += instructions * (chain.cells_before(stride) + link.reach.right / stride);
    option.heads += link.form == chain::Form::plain ? 0 : 1;
    option.gates += program.gate_count(program.operations[chain.first + i]);
    option.pointwise += program.operations[chain.first + i].chained.count();
    option.loads |= link.loads_residual << i;
    option.stores |= link.is_stored << i;
  }
  option.extra_cells = static_cast<float>(extra_cells) / static_cast<float>(option.instructions);
  return option;
}

}  // namespace

std::vector<ChainOption> list_chain_options(const Program& program) {
  std::vector<ChainOption> options;
  const auto offer = [&](const Chain& chain, int stride) {
    const int64_t most_halo = int64_t{chain::columns - chain::group_columns} * chain.fold;
    if (chain.halo_cells(stride) > most_halo) return;
    const ChainOption option = summarize(program, chain, stride);
    if (option.fills <= chain::max_fills) options.push_back(option);
  };
  const int operations = static_cast<int>(program.operations.size());
  for (int first = 0; first < operations; ++first) {
    for (int count = 1; count <= std::min(chain::max_steps, operations - first); ++count) {
      const std::optional<Chain> chain = make_chain(program, first, count);
      if (!chain) continue;
      offer(*chain, 1);
      if (chain->largest_stride > 1) offer(*chain, static_cast<int>(chain->largest_stride));
    }
  }
  return options;
}

}  // namespace atrous::graph
