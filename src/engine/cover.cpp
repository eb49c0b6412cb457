#include "engine/cover.hpp"

#include <utility>

#include "graph/chain_launch.hpp"
#include "graph/cost_model.hpp"

namespace atrous::engine {
namespace {

/// Rough times in nanoseconds, which only decide how changes are batched.
struct Costs {
  double product;
  double element;  // To write one.
  double operation;
  double weight;  // For each call of a layer.
};
constexpr Costs cpu_costs{.product = 0.02, .element = 0.3, .operation = 1000, .weight = 0.5};
constexpr Costs gpu_costs{.product = 5e-6, .element = 2e-3, .operation = 10000, .weight = 0};

/// A larger batch must save this share of each change's time, as it takes more memory.
constexpr double least_gain = 0.01;
constexpr float halo_launch_cycles = 3000;
constexpr int no_segment = -1;

double real(int64_t value) { return static_cast<double>(value); }

Range positions_of(std::span<const Change> changes) {
  return {changes.front().position, changes.back().position + 1};
}

}  // namespace

Coverer::Coverer(const Geometry& geometry, Lengths lengths, int64_t window, Device device)
    : geometry_(geometry), lengths_(std::move(lengths)), window_(window) {
  const Costs costs = device == Device::cpu ? cpu_costs : gpu_costs;
  element_cost_ = costs.element;
  const graph::Program& program = *geometry.program;
  for (const graph::Operation& operation : program.operations) {
    double weights = 0;
    if (operation.layer) {
      const Layer& layer = program.layer_of(operation);
      weights = real(round_up(layer.in_channels, 16) * round_up(layer.out_channels, 16)) *
                real(layer.kernel_size);
    }
    position_costs_.push_back(weights * costs.product);
    batch_cost_ += costs.operation + weights * costs.weight;
  }
  set_segments(graph::each_alone(program));
}

void Coverer::set_segments(std::span<const graph::Segment> segments) {
  segments_.assign(lengths_.size(), no_segment);
  is_joint_.assign(lengths_.size(), false);
  is_joint_[geometry_.output().tensor] = true;
  for (const graph::Segment& segment : segments) {
    for (int i = segment.first; i < segment.first + segment.count; ++i) {
      segments_[geometry_.result_of(i)] = segment.first;
      for (const Access& access : geometry_.accesses[i]) {
        if (segments_[access.view.tensor] != segment.first) is_joint_[access.view.tensor] = true;
      }
    }
  }
  joints_.clear();
  for (int i = 0; i < geometry_.operations(); ++i) {
    const int result = geometry_.result_of(i);
    if (geometry_.gives_table(i)) is_joint_[result] = false;
    if (is_joint_[result]) joints_.push_back(result);
  }
}

void Coverer::form_chains(const Change& typical, const NetworkShape& shape,
                          chain::Machine machine) {
  const graph::Program& program = *geometry_.program;
  const Cover least = cover({&typical, 1});
  graph::Ranges ranges(least.lengths, least.computed);
  if (!graph::fits_chains(program, ranges, shape)) return;
  const graph::CostModel model(program, ranges, shape, machine);
  const double cycles_per_element = real(shape.batch * size_of(DataType::f32)) /
                                    machine.multiprocessors / machine.memory_bytes_per_cycle;

  // Gives these operations the ranges that they have as a segment. Returns what its halos take.
  const auto try_segment = [&](int first, int end) {
    const auto set = [&](int tensor, Range range) { ranges.set(tensor, lengths_[tensor], range); };
    for (int i = first; i < end; ++i) {
      set(geometry_.result_of(i), {});
      for (const Access& access : geometry_.accesses[i]) set(access.view.tensor, {});
    }
    double cycles = 0;
    for (int i = end - 1; i >= first; --i) {
      const int result = geometry_.result_of(i);
      if (program.last_readers[result] >= end) {
        set(result, hull(ranges.needed(result), least.computed[result]));
        const int64_t halo = least.held[result].size() - ranges.needed(result).size();
        const double elements = real(halo * program.channels[result]);
        if (halo > 0) cycles += halo_launch_cycles + elements * cycles_per_element;
      }
      if (ranges.needed(result).is_empty()) continue;
      for (const Access& access : geometry_.accesses[i]) {
        const Range read = Geometry::reads(access, ranges.needed(result), lengths_);
        set(access.view.tensor, hull(ranges.needed(access.view.tensor), read));
      }
    }
    return static_cast<float>(cycles);
  };
  const auto alone = [&](int operation) {
    const float halos = try_segment(operation, operation + 1);
    return halos + model.alone(program.operations[operation]);
  };
  const auto chained = [&](const graph::ChainOption& option) {
    const float halos = try_segment(option.first, option.first + option.count);
    graph::ChainCost cost = model.chained(option);
    cost.cycles += halos;
    return cost;
  };
  set_segments(graph::cut(program, {alone, chained}));
}

graph::Program Coverer::cut_program() const {
  graph::Program program = *geometry_.program;
  const auto segment_of = [&](int operation) { return segments_[geometry_.result_of(operation)]; };
  std::erase_if(program.chain_options, [&](const graph::ChainOption& option) {
    return segment_of(option.first) != segment_of(option.first + option.count - 1);
  });
  return program;
}

Range Coverer::outputs_of(std::span<const Change> changes) const {
  const Range all{0, length_of(geometry_.output(), lengths_)};
  if (window_ == 0) return all;
  return nearest_part({changes.front().window, changes.back().window + window_}, all);
}

std::size_t Coverer::best_count(std::span<const Change> changes) const {
  std::size_t best = 1;
  double least = cover(changes.first(1)).cost + batch_cost_;
  while (best < changes.size()) {
    const std::size_t count = std::min(2 * best, changes.size());
    const double cost = cover(changes.first(count)).cost + batch_cost_ / static_cast<double>(count);
    if (cost > least * (1 - (count < changes.size() ? least_gain : 0))) break;
    best = count;
    least = cost;
  }
  return best;
}

Cover Coverer::cover(std::span<const Change> changes) const {
  const TensorRanges changed = geometry_.reached_by(positions_of(changes), lengths_);
  Cover in_place = cover(lengths_, changed, outputs_of(changes));
  if (geometry_.period == 0 || shift_of(changes.front(), changes.back()) == 0) return in_place;
  Cover shifted = shifted_cover(changes);
  const bool is_better = shifted.cost < in_place.cost && !reads_padding(shifted, changed, changes);
  return is_better ? shifted : in_place;
}

Cover Coverer::cover(Lengths lengths, const TensorRanges& changed, Range outputs) const {
  Cover cover{.lengths = std::move(lengths), .computed = {}, .held = {}};
  // At first these hold what is read within a tensor's segment, and what is read beyond it.
  cover.computed.resize(lengths_.size());
  cover.held.resize(lengths_.size());
  const graph::View output = geometry_.output();
  for (int i = geometry_.operations() - 1; i >= 0; --i) {
    const int result = geometry_.result_of(i);
    Range& computed = cover.computed[result];
    Range& held = cover.held[result];
    const Range wanted = result == output.tensor ? hull(held, outputs.moved(output.left)) : held;
    computed = hull(computed, is_joint_[result] ? intersection(changed[result], wanted) : wanted);
    computed = computed.is_empty() ? Range{} : geometry_.runnable(i, computed, cover.lengths);
    held = hull(computed, held);
    cover.cost += position_costs_[i] * real(computed.size()) +
                  element_cost_ * real(geometry_.program->channels[result]) * real(held.size());
    if (computed.is_empty()) continue;
    for (const Access& access : geometry_.accesses[i]) {
      const int tensor = access.view.tensor;
      Range& range = (segments_[tensor] == segments_[result] ? cover.computed : cover.held)[tensor];
      range = hull(range, Geometry::reads(access, computed, cover.lengths));
    }
  }
  if (output.tensor == geometry_.input()) cover.held[output.tensor] = outputs.moved(output.left);
  return cover;
}

/// In the last change's coordinates, on rows that are long enough for the first one's.
Cover Coverer::shifted_cover(std::span<const Change> changes) const {
  Range positions;
  Range outputs;
  const int64_t output_rate = geometry_.rates[geometry_.output().tensor];
  for (const Change& change : changes) {
    const int64_t shift = shift_of(change, changes.back());
    positions = hull(positions, positions_of({&change, 1}).moved(-shift * geometry_.period));
    outputs = hull(outputs, outputs_of({&change, 1}).moved(-shift * output_rate));
  }
  Lengths lengths = lengths_;
  const int64_t periods = -shift_of(changes.front(), changes.back());
  for (std::size_t i = 0; i < lengths.size(); ++i) lengths[i] += periods * geometry_.rates[i];
  const TensorRanges changed = geometry_.reached_by(positions, lengths);
  Cover shifted = cover(std::move(lengths), changed, outputs);
  shifted.is_shifted = true;
  return shifted;
}

/// Whether a sample needs a result that depends on where its row ends.
bool Coverer::reads_padding(const Cover& shifted, const TensorRanges& changed,
                            std::span<const Change> changes) const {
  const TensorRanges needed = geometry_.needed_for(outputs_of(changes), lengths_);
  const int64_t shift = shift_of(changes.front(), changes.back());
  for (int i = 0; i < geometry_.operations(); ++i) {
    const int result = geometry_.result_of(i);
    const Range computed = shifted.computed[result];
    const Range touched = hull(computed, computed.moved(shift * geometry_.rates[result]));
    const Range results = intersection(hull(touched, changed[result]), needed[result]);
    for (const Access& access : geometry_.accesses[i]) {
      const Range window = access.window(results);
      const bool is_padded = window.first < 0 || window.end > length_of(access.view, lengths_);
      if (access.is_whole || (is_padded && !results.is_empty())) return true;
    }
  }
  return false;
}

}  // namespace atrous::engine
