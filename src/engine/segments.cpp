#include "engine/segments.hpp"

#include <iterator>
#include <utility>

#include "engine_kernels.hpp"
#include "graph/chain_launch.hpp"
#include "graph/cost_model.hpp"
#include "plan/costs.hpp"

namespace atrous::engine {
namespace {

using graph::Segment;
using plan::real;

constexpr int no_segment = -1;

// In an H100's cycles.
constexpr float halo_launch = 3000;
constexpr float patched_launch = 9000;
constexpr float patched_tap = 6;  // For each position.
constexpr float head_output = 6;

bool can_be_patched(const graph::Program& program, const graph::Operation& operation) {
  bool has_all_channels = true;
  operation.for_each_operand(
      [&](graph::View view) { has_all_channels &= program.has_all_channels(view); });
  return operation.layer && has_all_channels && PatchedLayer::takes(program.layer_of(operation));
}

/// It is the last layer, so that no chain reads its result.
bool can_be_head(const graph::Program& program, int index) {
  const graph::Operation& head = program.operations[index];
  if (index == 0 || !head.layer || head.addend || !PatchedHead::takes(program.layer_of(head))) {
    return false;
  }
  const graph::Operation& before = program.operations[index - 1];
  const auto is_layer = [](const graph::Operation& later) { return later.layer.has_value(); };
  return can_be_patched(program, before) && head.x.tensor == before.result &&
         program.is_whole(head.x) && program.last_readers[before.result] == index &&
         std::ranges::none_of(std::span(program.operations).subspan(index + 1), is_layer);
}

/// The layers that are alone, and whose tensors only chains and other such layers touch.
std::vector<int> find_patched(const Geometry& geometry, std::span<const Segment> list) {
  const graph::Program& program = *geometry.program;
  std::vector<bool> is_planar(program.channels.size());
  is_planar[geometry.input()] = is_planar[geometry.output().tensor] = true;
  const auto for_each_tensor = [&](int operation, const auto& visit) {
    visit(geometry.result_of(operation));
    for (const Access& access : geometry.accesses[operation]) visit(access.view.tensor);
  };
  std::vector<int> patched;
  for (const Segment& segment : list) {
    if (!segment.tiling) patched.push_back(segment.first);
  }
  const auto drops_out = [&](int operation) {
    if (can_be_head(program, operation)) return false;
    bool fits = can_be_patched(program, program.operations[operation]);
    for_each_tensor(operation, [&](int tensor) { fits &= !is_planar[tensor]; });
    if (!fits) for_each_tensor(operation, [&](int tensor) { is_planar[tensor] = true; });
    return !fits;
  };
  while (std::erase_if(patched, drops_out) > 0) {
  }
  const std::vector<int> with_any_head = patched;
  std::erase_if(patched, [&](int operation) {
    return can_be_head(program, operation) &&
           !std::ranges::binary_search(with_any_head, operation - 1);
  });
  return patched;
}

/// The networks' cost model, on the ranges that operations would have as one segment.
class SegmentCosts {
 public:
  SegmentCosts(const Geometry& geometry, const Cover& least, const NetworkShape& shape,
               chain::Machine machine)
      : geometry_(geometry),
        program_(*geometry.program),
        least_(least),
        ranges_(least.lengths, least.computed),
        model_(program_, ranges_, shape, machine),
        samples_(real(shape.batch) / real(machine.multiprocessors)),
        memory_rate_(machine.memory_bytes_per_cycle) {}

  float alone(int index) {
    const graph::Operation& operation = program_.operations[index];
    const float result_halo = set_ranges(index, index + 1);
    const bool is_head = can_be_head(program_, index);
    if (!is_head && !can_be_patched(program_, operation)) {
      return result_halo + model_.alone(operation);
    }
    const Layer& layer = program_.layer_of(operation);
    const float position =
        is_head ? real(layer.out_channels) * head_output : real(layer.kernel_size) * patched_tap;
    return result_halo + patched_launch +
           samples_ * real(ranges_.needed(operation.result).size()) * position;
  }

  graph::ChainCost chained(const graph::ChainOption& option) {
    const float result_halos = set_ranges(option.first, option.first + option.count);
    const int source = program_.operations[option.first].x.tensor;
    graph::ChainCost cost = model_.chained(option);
    cost.cycles += result_halos + halo(source, least_.held[source], ranges_.needed(source));
    return cost;
  }

 private:
  [[nodiscard]] float halo(int tensor, Range there, Range wanted) const {
    const int64_t elements = (wanted.size() - there.size()) * program_.channels[tensor];
    return elements <= 0 ? 0
                         : halo_launch + samples_ * real(elements) * sizeof(float) / memory_rate_;
  }

  /// Returns what the halos of the segment's joints take.
  float set_ranges(int first, int end) {
    const auto set = [&](int tensor, Range range) {
      ranges_.set(tensor, least_.lengths[tensor], range);
    };
    for (int i = first; i < end; ++i) {
      set(geometry_.result_of(i), {});
      for (const Access& access : geometry_.accesses[i]) set(access.view.tensor, {});
    }
    float cycles = 0;
    for (int i = end - 1; i >= first; --i) {
      const int result = geometry_.result_of(i);
      if (program_.last_readers[result] >= end) {
        set(result, hull(ranges_.needed(result), least_.computed[result]));
        cycles += halo(result, ranges_.needed(result), least_.held[result]);
      }
      if (ranges_.needed(result).is_empty()) continue;
      for (const Access& access : geometry_.accesses[i]) {
        const Range read = Geometry::reads(access, ranges_.needed(result), least_.lengths);
        set(access.view.tensor, hull(ranges_.needed(access.view.tensor), read));
      }
    }
    return cycles;
  }

  const Geometry& geometry_;
  const graph::Program& program_;
  const Cover& least_;
  graph::Ranges ranges_;
  graph::CostModel model_;
  float samples_;  // For each multiprocessor.
  float memory_rate_;
};

}  // namespace

Segments::Segments(const Geometry& geometry, std::span<const Segment> list,
                   std::vector<int> patched_layers)
    : of_tensors(geometry.rates.size(), no_segment),
      is_joint(of_tensors.size()),
      patched(std::move(patched_layers)) {
  std::ranges::copy_if(patched, std::back_inserter(heads),
                       [&](int operation) { return can_be_head(*geometry.program, operation); });
  is_joint[geometry.output().tensor] = true;
  for (const Segment& segment : list) {
    for (int i = segment.first; i < segment.first + segment.count; ++i) {
      const int own = is_head(i) ? i - 1 : segment.first;
      of_tensors[geometry.result_of(i)] = own;
      for (const Access& access : geometry.accesses[i]) {
        if (of_tensors[access.view.tensor] != own) is_joint[access.view.tensor] = true;
      }
    }
  }
  for (int i = 0; i < geometry.operations(); ++i) {
    const int result = geometry.result_of(i);
    if (geometry.gives_table(i)) is_joint[result] = false;
    if (is_joint[result]) joints.push_back(result);
  }
}

Segments finest_segments(const Geometry& geometry) {
  const graph::Program& program = *geometry.program;
  std::vector<int> patched;
  for (int i = 0; i < geometry.operations(); ++i) {
    if (can_be_patched(program, program.operations[i])) patched.push_back(i);
  }
  return {geometry, graph::each_alone(program), std::move(patched)};
}

Segments fastest_segments(const Geometry& geometry, const Cover& least, const NetworkShape& shape,
                          chain::Machine machine) {
  const graph::Program& program = *geometry.program;
  if (!graph::fits_chains(program, {least.lengths, least.computed}, shape)) {
    return {geometry, graph::each_alone(program)};
  }
  SegmentCosts costs(geometry, least, shape, machine);
  const std::vector<Segment> list =
      graph::cut(program, {[&](int operation) { return costs.alone(operation); },
                           [&](const graph::ChainOption& option) { return costs.chained(option); }})
          .segments;
  return {geometry, list, find_patched(geometry, list)};
}

graph::Program Segments::cut(const Geometry& geometry) const {
  graph::Program program = *geometry.program;
  const auto segment_of = [&](int operation) { return of_tensors[geometry.result_of(operation)]; };
  std::erase_if(program.chain_options, [&](const graph::ChainOption& option) {
    return segment_of(option.first) != segment_of(option.first + option.count - 1) ||
           is_patched(option.first);
  });
  return program;
}

}  // namespace atrous::engine
