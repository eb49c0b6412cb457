// How well a set of constants ranks one request's timed plans.
#pragma once

#include <algorithm>
#include <cmath>
#include <variant>
#include <vector>

#include "plan/candidates.hpp"
#include "plan/description.hpp"
#include "tuner/timings.hpp"

namespace atrous::tuner {

/// All are shares of the fastest plan's time.
struct Score {
  double regret = 0;         ///< What the pick loses.
  double likely_regret = 0;  ///< The same if near ties went either way, which a search can follow.
  double misfit = 0;         ///< The variance of the estimates' errors, mostly of the faster plans.
};

class Contest {
 public:
  /// Leaves out plans that are no longer offered, or were not timed.
  explicit Contest(const Timings& timings) : layer_(timings.layer), request_(timings.request) {
    const auto enter = [&](const auto& plan) {
      const auto timed = timings.cycles.find(plan::describe(plan));
      if (timed != timings.cycles.end()) entries_.push_back({plan, timed->second});
    };
    if (timings.kernel == plan::Planned::weight_gradient) {
      plan::for_each_plan<plan::WeightGradientPlan>(request_, enter);
    } else {
      plan::for_each_plan<plan::ConvPlan>(request_, enter);
    }
    if (entries_.empty()) throw Error("the timings are of other plans than this build offers");
    fastest_ = std::ranges::min(entries_, {}, &Entry::cycles).cycles;
  }

  [[nodiscard]] int layer() const { return layer_; }

  [[nodiscard]] Score score(const plan::Costs& costs) const {
    constexpr double near_tie = 0.01;
    std::vector<double> estimates;
    estimates.reserve(entries_.size());
    const auto estimate = [&](const auto& plan) { return estimate_cycles(request_, plan, costs); };
    for (const Entry& entry : entries_)
      estimates.push_back(std::visit(estimate, entry.plan) / fastest_);
    const auto pick = std::ranges::min_element(estimates);

    WeightedMoments regrets;
    WeightedMoments errors;  // Their mean is the rest of the call, which no estimate includes.
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      const double time = entries_[i].cycles / fastest_;
      const double behind = (estimates[i] - *pick) / near_tie;
      if (behind < 20) regrets.add(time - 1, std::exp(-behind));
      errors.add(estimates[i] - time, 1 / (time * time * time * time));
    }
    return {entries_[pick - estimates.begin()].cycles / fastest_ - 1, regrets.mean(),
            errors.variance()};
  }

 private:
  struct Entry {
    std::variant<plan::ConvPlan, plan::WeightGradientPlan> plan;
    double cycles;
  };

  struct WeightedMoments {
    double weights = 0;
    double sum = 0;
    double squares = 0;

    void add(double value, double weight) {
      weights += weight;
      sum += weight * value;
      squares += weight * value * value;
    }
    [[nodiscard]] double mean() const { return sum / weights; }
    [[nodiscard]] double variance() const { return squares / weights - mean() * mean(); }
  };

  int layer_;
  plan::Request request_;
  std::vector<Entry> entries_;
  double fastest_ = 0;
};

}  // namespace atrous::tuner
