// Each tensor's length, forward from the inputs, and the positions that the outputs need of it.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "graph/program.hpp"

namespace atrous::graph {

/// Positions from `first` up to, not including, `end`.
struct Range {
  int64_t first = 0;
  int64_t end = 0;

  [[nodiscard]] constexpr int64_t size() const { return end - first; }
  [[nodiscard]] constexpr bool is_empty() const { return end <= first; }
  [[nodiscard]] constexpr Range moved(int64_t by) const { return {first + by, end + by}; }
  bool operator==(const Range&) const = default;
};

constexpr Range intersection(Range a, Range b) {
  return {std::max(a.first, b.first), std::min(a.end, b.end)};
}

constexpr Range hull(Range a, Range b) {
  if (a.is_empty() || b.is_empty()) return a.is_empty() ? b : a;
  return {std::min(a.first, b.first), std::max(a.end, b.end)};
}

/// The positions of x that these outputs' taps cover, padding included.
constexpr Range window_of(const Layer& layer, Range outputs) {
  return {outputs.first - layer.pad_left, outputs.end - layer.pad_left + span_of(layer)};
}

/// Ranges count a tensor's own positions, whichever view reads them.
class Ranges {
 public:
  Ranges() = default;
  /// Throws if the lengths do not fit the graph. A layer with a residual runs whole if more than
  /// `whole_share` of it is needed.
  Ranges(const Program& program, std::span<const int64_t> input_lengths, double whole_share = 1);
  /// For a part of a call. `held` may be empty, if it is the same as `needed`.
  Ranges(std::vector<int64_t> lengths, std::vector<Range> needed, std::vector<Range> held = {})
      : lengths_(std::move(lengths)), needed_(std::move(needed)), held_(std::move(held)) {}

  void set(int tensor, int64_t length, Range needed) {
    lengths_[tensor] = length;
    needed_[tensor] = needed;
  }

  [[nodiscard]] Range extent(View view) const {
    return {view.left, lengths_[view.tensor] - view.right};
  }
  /// What is computed of an operation's result. Only a part of a call can have none.
  [[nodiscard]] Range needed(int tensor) const { return needed_[tensor]; }
  /// What is stored of it. The plan's owner fills the rest, before any launch reads it.
  [[nodiscard]] Range held(int tensor) const { return (held_.empty() ? needed_ : held_)[tensor]; }
  /// The positions of x that a layer's needed outputs cover, padding included.
  [[nodiscard]] Range window(const Layer& layer, const Operation& operation) const {
    return window_of(layer, needed(operation.result)).moved(operation.x.left);
  }

 private:
  void need(int tensor, Range range) { needed_[tensor] = hull(needed_[tensor], range); }
  void push_back_through(const Layer& layer, const Operation& operation, double whole_share);
  void push_back_through_pass(const Operation& operation);

  std::vector<int64_t> lengths_;
  std::vector<Range> needed_;
  std::vector<Range> held_;
};

}  // namespace atrous::graph
