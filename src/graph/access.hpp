// Which positions of its operands an operation reads. Backward, that gives what some outputs need.
// Forward, it gives what a change reaches, and what a stream can finish.
#pragma once

#include <algorithm>

#include "graph/ranges.hpp"

namespace atrous::graph {

/// For a positive divisor and a value of either sign.
constexpr int64_t divide_down(int64_t value, int64_t divisor) {
  return divisor == 1 ? value : value / divisor - (value % divisor < 0 ? 1 : 0);
}
constexpr int64_t divide_up(int64_t value, int64_t divisor) {
  return -divide_down(-value, divisor);
}

/// The part of `range` within `bounds`, or else the position of `bounds` that is nearest to it.
constexpr Range nearest_part(Range range, Range bounds) {
  const int64_t first = std::clamp(range.first, bounds.first, bounds.end - 1);
  return {first, std::clamp(range.end, first + 1, bounds.end)};
}

/// Result t reads `span + 1` positions of the view, from (t * stride + first) / phases on.
/// All ranges here count the view's positions.
struct Access {
  View view{};
  int64_t first = 0;
  int64_t span = 0;
  int64_t stride = 1;
  int64_t phases = 1;
  pass::Padding padding = pass::Padding::zeros;
  int64_t pad_right = 0;
  bool is_whole = false;  ///< Instead, each result reads all positions.

  /// Padding included.
  [[nodiscard]] constexpr Range window(Range results) const {
    return {divide_down(results.first * stride + first, phases),
            divide_down((results.end - 1) * stride + first, phases) + span + 1};
  }

  /// The positions that give that window its values. Never empty, as the kernels need some.
  [[nodiscard]] constexpr Range reads(Range results, int64_t length) const {
    Range range = window(results);
    const bool is_padded = range.first < 0 || range.end > length;
    if (is_whole || (is_padded && padding == pass::Padding::circular)) return {0, length};
    if (is_padded && padding == pass::Padding::reflect) {
      const int64_t mirrored = length - 1 - std::min(range.end - length, pad_right);
      range = {std::min(range.first, mirrored), std::max(range.end, 1 - range.first)};
    }
    return nearest_part(range, {0, length});
  }

  /// The first result whose window reaches this position, or goes beyond it.
  [[nodiscard]] constexpr int64_t first_to_reach(int64_t position) const {
    return divide_up((position - span) * phases - first, stride);
  }

  /// The results that read these positions. It may go beyond the result's ends.
  [[nodiscard]] constexpr Range dependents(Range positions, int64_t length) const {
    constexpr Range all{0, max_length};
    const bool is_copied = padding != pass::Padding::zeros;
    const bool is_near_left = positions.first <= (padding == pass::Padding::replicate ? 0 : -first);
    const bool is_near_right =
        positions.end >= length - (padding == pass::Padding::replicate ? 0 : pad_right);
    const bool wraps = padding == pass::Padding::circular &&
                       (positions.first < pad_right || positions.end > length + first);
    if (is_whole || wraps) return all;
    return {is_copied && is_near_left ? all.first : first_to_reach(positions.first),
            is_copied && is_near_right ? all.end : first_to_reach(positions.end + span)};
  }
};

/// How an operation reads its x, and the operands of its pass's steps.
inline Access access_of(const Program& program, const Operation& operation) {
  const auto of_layer = [&](const Layer& layer) {
    return Access{.view = operation.x,
                  .first = -layer.pad_left,
                  .span = span_of(layer),
                  .stride = layer.stride,
                  .pad_right = layer.pad_right};
  };
  if (operation.layer) return of_layer(program.layer_of(operation));
  if (const auto* const filter = operation.ending<Pass::Filter>()) return of_layer(filter->layer);
  const auto* const map = operation.ending<Pass::Map>();
  if (map == nullptr) return {operation.x};
  if (map->merges())
    return {.view = operation.x, .first = map->merge.first, .phases = map->merge.count};
  return {.view = operation.x,
          .first = map->spread.first,
          .span = (map->spread.phases - 1) * map->spread.spacing,
          .stride = map->spread.stride,
          .padding = map->spread.padding,
          .pad_right = map->pad_right};
}

template <class Visit>
void for_each_access(const Program& program, const Operation& operation, const Visit& visit) {
  const auto visit_as = [&](Access access, View view, bool is_whole = false) {
    access.view = view;
    access.is_whole = is_whole;
    visit(access);
  };
  const auto visit_steps = [&](const std::vector<Step>& steps, const Access& access) {
    for (const Step& step : steps) {
      if (step.operand) visit_as(access, *step.operand, step.settings.is_stretched);
      if (step.moments) {
        visit_as(access, *step.moments, step.settings.statistics != Statistics::position);
      }
    }
  };
  const Access main = access_of(program, operation);
  visit(main);
  if (operation.addend) visit_as({}, *operation.addend);
  const auto* const map = operation.ending<Pass::Map>();
  if (map != nullptr && map->rest) visit_as(main, *map->rest);
  visit_steps(operation.pass.steps, main.phases > 1 ? Access{} : main);
  if (const auto* const filter = operation.ending<Pass::Filter>()) visit_steps(filter->after, {});
}

}  // namespace atrous::graph
