// One launch's worth of a graph: a dense layer of stride 1, or a pass.
#pragma once

#include <algorithm>
#include <optional>
#include <variant>
#include <vector>

#include "pass.hpp"

namespace atrous::graph {

using std::int64_t;

/// Some channels of a tensor, without some positions at its ends. Crops become views, and never
/// run.
struct View {
  int tensor = 0;
  int64_t left = 0;
  int64_t right = 0;
  int64_t first_channel = 0;
  int64_t channels = 0;

  auto operator<=>(const View&) const = default;
};

constexpr View cropped(View view, int64_t left, int64_t right) {
  return {view.tensor, view.left + left, view.right + right, view.first_channel, view.channels};
}
constexpr View channels_of(View view, int64_t first, int64_t count) {
  return {view.tensor, view.left, view.right, view.first_channel + first, count};
}
/// The part of `view` that `part` is of a tensor of that view's shape.
constexpr View within(View view, View part) {
  return channels_of(cropped(view, part.left, part.right), part.first_channel, part.channels);
}

/// The settings lack their pointers, which each run fills in from the other fields.
struct Step {
  pass::Step settings{};
  std::optional<int> weights{};
  std::optional<View> operand{};
  std::optional<View> moments{};
};

struct Pass {
  struct Map {
    pass::Merge merge{};
    std::optional<View> rest{};
    pass::Spread spread{};
    bool pads = false;  ///< Some results that are used lie outside the values.
    int64_t pad_right = 0;

    [[nodiscard]] bool merges() const { return merge.count > 1; }
    [[nodiscard]] bool spreads() const { return pads || spread.stride > 1; }
  };
  struct Filter {
    Layer layer{};
    int weights = 0;
    int conv = 0;  ///< Among the graph's layers.
    std::vector<Step> after{};
  };
  /// Its result is a table of moments, not a signal.
  struct Measure {
    Graph::Normalize norm{};
  };
  struct Softmax {
    bool is_log = false;
  };
  /// A dense or transposed layer's convolution and bias, in the wide kernel. It has no steps.
  struct Wide {
    Layer layer{};
    int weights = 0;
    int conv = 0;
    pass::Padding padding = pass::Padding::zeros;
  };

  std::vector<Step> steps{};
  std::variant<Map, Filter, Measure, Softmax, Wide> end = Map{};

  /// Whether each result comes from the same channel and position of x and of the operands.
  [[nodiscard]] bool is_pointwise() const {
    const auto* const map = std::get_if<Map>(&end);
    return map != nullptr && !map->merges() && !map->spreads();
  }

  [[nodiscard]] bool has_position_norm() const {
    return std::ranges::any_of(steps, [](const Step& step) {
      return step.settings.statistics == pass::Statistics::position;
    });
  }

  template <class Visit>
  void for_each_step(const Visit& visit) const {
    for (const Step& step : steps) visit(step);
    if (const auto* const filter = std::get_if<Filter>(&end)) {
      for (const Step& step : filter->after) visit(step);
    }
  }
};

/// The activations, scales and masks that only a chain runs with a layer.
struct ChainedSteps {
  std::vector<Step> pre{};   ///< After the layer's norm, and before its own `pre`.
  std::vector<Step> mid{};   ///< After its own `mid`,
  std::vector<Step> post{};  ///< and its own `post`.

  [[nodiscard]] int count() const {
    return static_cast<int>(pre.size() + mid.size() + post.size());
  }

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (const auto* const steps : {&pre, &mid, &post}) std::ranges::for_each(*steps, visit);
  }
};

/// result = layer(x) with `addend` as its residual, or else pass(x).
struct Operation {
  std::optional<int> layer{};
  View x{};
  std::optional<View> addend{};
  int result = 0;
  Pass pass{};
  ChainedSteps chained{};
  bool joins_previous = false;  ///< A map in the same launch of the wide kernel.

  /// The pass's end, if this is a pass that has such a one.
  template <class End>
  [[nodiscard]] const End* ending() const {
    return layer ? nullptr : std::get_if<End>(&pass.end);
  }
  [[nodiscard]] bool is_pointwise() const { return !layer && pass.is_pointwise(); }

  template <class Visit>
  void for_each_operand(const Visit& visit) const {
    visit(x);
    if (addend) visit(*addend);
    if (const auto* const map = ending<Pass::Map>(); map != nullptr && map->rest) visit(*map->rest);
    const auto of_step = [&](const Step& step) {
      if (step.operand) visit(*step.operand);
      if (step.moments) visit(*step.moments);
    };
    pass.for_each_step(of_step);
    chained.for_each(of_step);
  }
};

/// Takes all of a layer's taps as one phase.
constexpr pass::Derivation derivation_of(const Layer& layer) {
  return {.in_channels = layer.in_channels,
          .out_channels = layer.out_channels,
          .kernel_size = layer.kernel_size,
          .is_transposed = layer.form == Layer::Form::transposed,
          .taps = layer.kernel_size};
}

/// Where a program's layer gets its weights.
struct LayerSource {
  int weights = 0;
  int conv = 0;  ///< Among the graph's layers.
  /// Without its pointers. Absent if the layer takes the caller's weights as they are.
  std::optional<pass::Derivation> derivation{};
  std::optional<int> norm{};  ///< The weights of a norm after the layer.
  /// Gives only some taps' sums, which a second layer takes as its addend. It has no bias.
  bool is_partial = false;
  std::optional<int> input_norm{};  ///< The weights of its own norm, if that is another node.
};

}  // namespace atrous::graph
