#include "engine/cover.hpp"

#include <limits>
#include <numeric>
#include <utility>

#include "plan/arithmetic.hpp"

namespace atrous::engine {
namespace {

constexpr int longest_segment = 16;
constexpr int no_segment = -1;
/// A larger batch must save this share of each change's time, as it takes more memory.
constexpr double least_gain = 0.01;

double real(int64_t value) { return static_cast<double>(value); }

Range positions_of(std::span<const Change> changes) {
  return {changes.front().position, changes.back().position + 1};
}

}  // namespace

Coverer::Coverer(const Geometry& geometry, Lengths lengths, int64_t window, Costs costs,
                 DataType type, const Change& typical, int64_t count)
    : geometry_(geometry),
      lengths_(std::move(lengths)),
      window_(window),
      costs_(costs),
      element_bytes_(size_of(type)) {
  const graph::Program& program = *geometry.program;
  for (const graph::Operation& operation : program.operations) {
    double weights = 0;
    if (operation.layer) {
      const Layer& layer = program.layer_of(operation);
      weights = real(round_up(layer.in_channels, 16) * round_up(layer.out_channels, 16)) *
                real(layer.kernel_size);
    }
    const double bytes = real(program.channels[operation.result] * element_bytes_);
    position_costs_.push_back(weights * costs.product + bytes * costs.byte);
    batch_cost_ += costs.launch + weights * costs.weight;
  }
  std::vector<int> each_alone(geometry.operations());
  std::iota(each_alone.begin(), each_alone.end(), 0);
  set_segments(std::move(each_alone));
  set_segments(cheapest_segments(cover({&typical, 1}), count));
}

void Coverer::set_segments(std::vector<int> segments) {
  segments_ = std::move(segments);
  makers_.assign(lengths_.size(), no_segment);
  is_joint_.assign(lengths_.size(), false);
  is_joint_[geometry_.output().tensor] = true;
  for (int i = 0; i < geometry_.operations(); ++i) {
    makers_[geometry_.result_of(i)] = segments_[i];
    for (const Access& access : geometry_.accesses[i]) {
      if (makers_[access.view.tensor] != segments_[i]) is_joint_[access.view.tensor] = true;
    }
  }
  joints_.clear();
  for (int i = 0; i < geometry_.operations(); ++i) {
    const int result = geometry_.result_of(i);
    if (geometry_.gives_table(i)) is_joint_[result] = false;
    if (is_joint_[result]) joints_.push_back(result);
  }
}

double Coverer::joint_cost(int tensor, Range computed, Range held) const {
  // Between chains, the whole tensor makes a trip through memory that it would not otherwise.
  const int64_t positions = held.size() - (costs_.has_chains ? 0 : computed.size());
  return 2 * real(positions) * real(geometry_.program->channels[tensor] * element_bytes_) *
         costs_.byte;
}

/// By dynamic programming over the segments' ends. `least` has each operation alone.
std::vector<int> Coverer::cheapest_segments(const Cover& least, int64_t count) const {
  const int operations = geometry_.operations();
  const double launch = costs_.launch / real(count);
  std::vector<double> costs(operations + 1, std::numeric_limits<double>::infinity());
  std::vector<int> firsts(operations + 1);
  costs[0] = 0;
  TensorRanges read(lengths_.size());
  for (int end = 1; end <= operations; ++end) {
    std::ranges::fill(read, Range{});
    double cost = 0;
    for (int first = end - 1; first >= std::max(end - longest_segment, 0); --first) {
      const int result = geometry_.result_of(first);
      Range computed = read[result];
      if (geometry_.program->last_readers[result] >= end) {
        computed = hull(computed, least.computed[result]);
        cost += launch + joint_cost(result, computed, hull(computed, least.held[result]));
      }
      cost += position_costs_[first] * real(computed.size());
      for (const Access& access : geometry_.accesses[first]) {
        Range& range = read[access.view.tensor];
        range = hull(range, Geometry::reads(access, computed, least.lengths));
      }
      if (costs[first] + cost < costs[end]) {
        costs[end] = costs[first] + cost;
        firsts[end] = first;
      }
    }
  }
  std::vector<int> segments(operations);
  for (int end = operations; end > 0; end = firsts[end]) {
    std::fill(segments.begin() + firsts[end], segments.begin() + end, firsts[end]);
  }
  return segments;
}

graph::Program Coverer::cut_program() const {
  graph::Program program = *geometry_.program;
  std::erase_if(program.chain_options, [&](const graph::ChainOption& option) {
    return segments_[option.first] != segments_[option.first + option.count - 1];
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
    Range fresh = result == output.tensor ? hull(held, outputs.moved(output.left)) : held;
    if (is_joint_[result]) {
      const Range part = intersection(changed[result], fresh);
      // No operation may be empty.
      fresh = part.is_empty() && computed.is_empty() ? nearest_part(changed[result], fresh) : part;
    }
    computed = geometry_.runnable(i, hull(computed, fresh), cover.lengths);
    held = hull(held, computed);
    cover.cost += position_costs_[i] * real(computed.size());
    if (is_joint_[result]) cover.cost += joint_cost(result, computed, held);
    for (const Access& access : geometry_.accesses[i]) {
      const int tensor = access.view.tensor;
      Range& range = (makers_[tensor] == segments_[i] ? cover.computed : cover.held)[tensor];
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
