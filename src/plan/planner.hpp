// Picks the plan that the cost model ranks first. Throws if none fits.
#pragma once

#include "plan/conv_plan.hpp"
#include "plan/weight_gradient_plan.hpp"

namespace atrous::plan {

ConvPlan plan_conv(const ConvShape& shape, const Machine& machine);
WeightGradientPlan plan_weight_gradient(const ConvShape& shape, const Machine& machine,
                                        bool has_rider);

}  // namespace atrous::plan
