// A plan in words, such as "columns=192 row_workers=2 folded=0". They tell a request's plans apart.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "plan/conv_plan.hpp"
#include "plan/weight_gradient_plan.hpp"

namespace atrous::plan {

struct Field {
  std::string_view name;
  int value;

  bool operator==(const Field&) const = default;
};

constexpr auto fields_of(const ConvPlan& plan) {
  return std::to_array<Field>({{"columns", plan.columns},
                               {"row_workers", plan.row_workers},
                               {"folded", plan.folded},
                               {"swapped", plan.swapped},
                               {"compact", plan.compact},
                               {"slides", plan.slides},
                               {"overlaps", plan.overlaps},
                               {"resident", plan.resident},
                               {"self_prepared", plan.self_prepared},
                               {"half_buffer", plan.buffering == Buffering::half},
                               {"stashes", plan.stashes},
                               {"step_groups", plan.step_groups},
                               {"slots", plan.slots}});
}

constexpr auto fields_of(const WeightGradientPlan& plan) {
  return std::to_array<Field>({{"columns", plan.tile.columns},
                               {"fragments", plan.tile.fragments},
                               {"patch_taps", plan.patch_taps},
                               {"patch_groups", plan.patch_groups},
                               {"stage_length", plan.stage_length},
                               {"prestaged", plan.prestaged},
                               {"slots", plan.slots}});
}

template <class Plan>
std::string describe(const Plan& plan) {
  std::string words;
  for (const auto& [name, value] : fields_of(plan))
    words.append(words.empty() ? "" : " ").append(name).append("=").append(std::to_string(value));
  return words;
}

}  // namespace atrous::plan
