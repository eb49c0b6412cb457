#include "graph/cut.hpp"

#include <algorithm>
#include <array>

#include "graph/cost_model.hpp"

namespace atrous::graph {
namespace {

/// What lies between two launches. Only chains take interleaved tensors.
enum Boundary : std::uint8_t { planar, interleaved };

/// The cheapest way to run the operations up to a boundary.
struct Route {
  float cycles = never;
  Segment last;
  Boundary before = planar;

  void offer(float other_cycles, const Segment& segment, Boundary start) {
    if (other_cycles < cycles) *this = {other_cycles, segment, start};
  }
};

}  // namespace

std::vector<Segment> each_alone(const Program& program) {
  std::vector<Segment> segments(program.operations.size());
  for (int i = 0; i < std::ssize(segments); ++i) segments[i].first = i;
  return segments;
}

Cut cut(const Program& program, const Ranges& ranges, const NetworkShape& shape,
        chain::Machine machine) {
  const CostModel model(program, ranges, shape, machine);
  return cut(program, {[&](int operation) { return model.alone(program.operations[operation]); },
                       [&](const ChainOption& option) { return model.chained(option); }});
}

Cut cut(const Program& program, const LaunchCosts& costs) {
  const int operations = static_cast<int>(program.operations.size());
  std::vector<std::array<Route, 2>> routes(operations + 1);
  routes[0][planar].cycles = 0;

  float all_alone = 0;
  auto option = program.chain_options.begin();
  for (int first = 0; first < operations; ++first) {
    const auto& here = routes[first];
    const float alone = costs.alone(first);
    all_alone += alone;
    routes[first + 1][planar].offer(here[planar].cycles + alone, {.first = first}, planar);
    for (; option != program.chain_options.end() && option->first == first; ++option) {
      const ChainCost cost = costs.chained(*option);
      const float from_planar = here[planar].cycles + cost.planar_input;
      const Boundary start = from_planar < here[interleaved].cycles ? planar : interleaved;
      const float cycles = std::min(from_planar, here[interleaved].cycles) + cost.cycles;
      const Segment segment{first, option->count, cost.tiling};
      auto& there = routes[first + option->count];
      there[interleaved].offer(cycles, segment, start);
      there[planar].offer(cycles + cost.planar_output, segment, start);
    }
  }
  const float with_chains = routes.back()[planar].cycles + CostModel::packing;
  if (all_alone <= with_chains) return {each_alone(program), all_alone};

  std::vector<Segment> segments;
  for (const Route* route = &routes.back()[planar]; route != &routes.front()[planar];
       route = &routes[route->last.first][route->before]) {
    segments.push_back(route->last);
  }
  std::reverse(segments.begin(), segments.end());
  return {segments, with_chains};
}

}  // namespace atrous::graph
