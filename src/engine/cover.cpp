#include "engine/cover.hpp"

#include <utility>

#include "plan/arithmetic.hpp"

namespace atrous::engine {
namespace {

/// Rough times in nanoseconds, which only decide how changes are batched.
struct Costs {
  double product;
  double element;  // To write one.
  double operation;
  double weight;      // For each call of a layer.
  int64_t most_taps;  // In the spectral form, a longer filter costs a position no more.
};
constexpr Costs cpu_costs{
    .product = 0.01, .element = 0.3, .operation = 3000, .weight = 0.15, .most_taps = 6};
constexpr Costs gpu_costs{.product = 5e-6,
                          .element = 2e-3,
                          .operation = 10000,
                          .weight = 0,
                          .most_taps = graph::max_length};

/// A larger batch must save this share of each change's time, as it takes more memory.
constexpr double least_gain = 0.01;

double real(int64_t value) { return static_cast<double>(value); }

Range positions_of(std::span<const Change> changes) {
  return {changes.front().position, changes.back().position + 1};
}

}  // namespace

Coverer::Coverer(const Geometry& geometry, Lengths lengths, int64_t window, Device device)
    : geometry_(geometry),
      lengths_(std::move(lengths)),
      window_(window),
      segments_(geometry, graph::each_alone(*geometry.program)) {
  const Costs costs = device == Device::cpu ? cpu_costs : gpu_costs;
  element_cost_ = costs.element;
  const graph::Program& program = *geometry.program;
  for (const graph::Operation& operation : program.operations) {
    double filters = 0;
    int64_t taps = 0;
    if (operation.layer) {
      const Layer& layer = program.layer_of(operation);
      filters = real(round_up(layer.in_channels, 16) * round_up(layer.out_channels, 16));
      taps = layer.kernel_size;
    }
    position_costs_.push_back(filters * real(std::min(taps, costs.most_taps)) * costs.product);
    batch_cost_ += costs.operation + filters * real(taps) * costs.weight;
  }
}

void Coverer::form_chains(const Change& typical, const NetworkShape& shape,
                          chain::Machine machine) {
  segments_ = finest_segments(geometry_);
  segments_ = fastest_segments(geometry_, cover({&typical, 1}), shape, machine);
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

Cover Coverer::cover(std::span<const Change> changes, Patching patching) const {
  const TensorRanges changed = geometry_.reached_by(positions_of(changes), lengths_);
  Cover in_place = cover(lengths_, changed, outputs_of(changes), patching);
  if (geometry_.period == 0 || shift_of(changes.front(), changes.back()) == 0) return in_place;
  Cover shifted = shifted_cover(changes, patching);
  const bool is_better = shifted.cost < in_place.cost && !reads_padding(shifted, changed, changes);
  return is_better ? shifted : in_place;
}

Cover Coverer::cover(Lengths lengths, const TensorRanges& changed, Range outputs,
                     Patching patching) const {
  // Until a tensor's turn, `computed` is what its own segment reads, and `wanted` what others do.
  TensorRanges wanted(lengths_.size());
  Cover cover{.lengths = std::move(lengths), .computed = wanted, .held = wanted};
  const graph::View output = geometry_.output();
  wanted[output.tensor] = outputs.moved(output.left);
  for (int i = geometry_.operations() - 1; i >= 0; --i) {
    const int result = geometry_.result_of(i);
    Range& computed = cover.computed[result];
    computed =
        hull(computed, segments_.is_joint[result] ? intersection(changed[result], wanted[result])
                                                  : wanted[result]);
    computed = computed.is_empty() ? Range{} : geometry_.runnable(i, computed, cover.lengths);
    const Range held = cover.held[result] = hull(computed, cover.held[result]);
    cover.cost += position_costs_[i] * real(computed.size()) +
                  element_cost_ * real(geometry_.program->channels[result]) * real(held.size());
    if (computed.is_empty()) continue;
    const bool needs_halos = patching == Patching::off || !segments_.is_patched(i);
    for (const Access& access : geometry_.accesses[i]) {
      const int tensor = access.view.tensor;
      const auto extend = [read = Geometry::reads(access, computed, cover.lengths)](Range& range) {
        range = hull(range, read);
      };
      const bool is_own = segments_.of_tensors[tensor] == segments_.of_tensors[result];
      extend(is_own ? cover.computed[tensor] : wanted[tensor]);
      if (needs_halos) extend(cover.held[tensor]);
    }
  }
  if (output.tensor == geometry_.input()) cover.held[output.tensor] = wanted[output.tensor];
  return cover;
}

/// In the last change's coordinates, on rows that are long enough for the first one's.
Cover Coverer::shifted_cover(std::span<const Change> changes, Patching patching) const {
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
  Cover shifted = cover(std::move(lengths), changed, outputs, patching);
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
