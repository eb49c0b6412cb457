// The plans that answer a request, and what each would cost: one interface to both kernels'.
#pragma once

#include <type_traits>

#include "plan/conv_choices.hpp"
#include "plan/conv_cost.hpp"
#include "plan/weight_gradient_choices.hpp"
#include "plan/weight_gradient_cost.hpp"

namespace atrous::plan {

template <class Plan, class Visit>
void for_each_plan(const Request& request, Visit visit) {
  if constexpr (std::is_same_v<Plan, ConvPlan>) {
    for_each_conv_plan(request.shape, request.machine, visit);
  } else {
    for_each_weight_gradient_plan(request.shape, request.machine, visit);
  }
}

inline float estimate_cycles(const Request& request, const ConvPlan& plan, const Costs& costs) {
  return ConvCost(request.shape, request.machine, plan, costs).cycles();
}

inline float estimate_cycles(const Request& request, const WeightGradientPlan& plan,
                             const Costs& costs) {
  return WeightGradientCost(request.shape, request.machine, plan, costs).cycles(request.has_rider);
}

}  // namespace atrous::plan
