#include "plan/planner.hpp"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <limits>
#include <mutex>
#include <optional>
#include <sstream>

#include "atrous/context.hpp"
#include "plan/candidates.hpp"
#include "plan/description.hpp"
#include "plan/recent.hpp"
#include "plan/steering.hpp"

namespace atrous::plan {
namespace {

struct SteeredKernel {
  std::string words;
  std::vector<Field> wanted;
  Decision decision;
};

std::atomic<bool> is_steered{false};
std::atomic<int> steered_multiprocessors{0};
std::mutex steering_mutex;
std::array<SteeredKernel, 3> steered_kernels;

SteeredKernel& state_of(Planned kernel) { return steered_kernels.at(static_cast<int>(kernel)); }

template <class Plan>
SteeredKernel parse_wanted(const std::string& words) {
  SteeredKernel kernel{words, {}, {}};
  auto fields = fields_of(Plan{});
  std::istringstream stream(words);
  for (std::string word; stream >> word;) {
    const std::size_t equals = std::min(word.find('='), word.size() - 1);
    const auto field = std::ranges::find(fields, word.substr(0, equals), &Field::name);
    const char* const end = word.data() + word.size();
    int value = 0;
    const auto [stop, error] = std::from_chars(word.data() + equals + 1, end, value);
    if (field == fields.end() || stop != end || error != std::errc{})
      throw Error("a plan has words like these: " + describe(Plan{}) + "; but not " + word);
    kernel.wanted.push_back({field->name, value});
  }
  return kernel;
}

template <class Plan>
bool has_fields(const Plan& plan, const std::vector<Field>& wanted) {
  return std::ranges::all_of(
      wanted, [&](const Field& field) { return std::ranges::count(fields_of(plan), field) > 0; });
}

template <class Plan>
std::optional<Plan> cheapest(const Request& request, const std::vector<Field>& wanted) {
  std::optional<Plan> best;
  float lowest = std::numeric_limits<float>::infinity();
  for_each_plan<Plan>(request, [&](const Plan& plan) {
    if (!has_fields(plan, wanted)) return;
    if (const float cycles = estimate_cycles(request, plan, Costs{}); cycles < lowest) {
      lowest = cycles;
      best = plan;
    }
  });
  return best;
}

template <class Plan>
Plan choose(Planned kernel, const Request& request) {
  const auto choose_freely = [&] {
    if (const auto plan = cheapest<Plan>(request, {})) return *plan;
    throw Error(std::string("the shared memory limit is too low for the ") +
                (kernel == Planned::weight_gradient ? "weight gradient" : "convolution"));
  };
  if (!is_steered) {
    // Choosing can take longer than launching, and a call asks again after sizing its workspace.
    thread_local Recent<Request, Plan, 256> recent;
    return recent.answer(request, choose_freely);
  }
  const std::scoped_lock lock(steering_mutex);
  SteeredKernel& state = state_of(kernel);
  const std::optional<Plan> plan =
      state.wanted.empty() ? choose_freely() : cheapest<Plan>(request, state.wanted);
  if (!plan) throw Error("no plan for this call has " + state.words);
  state.decision = {request, describe(*plan)};
  return *plan;
}

/// Kernels count tiles and chunks in ints.
constexpr int most_items = std::numeric_limits<int>::max() / 4;

}  // namespace

ConvPlan plan_conv(const ConvShape& shape, const Machine& machine) {
  const Planned kernel = shape.flips_weights ? Planned::input_gradient : Planned::forward;
  const auto plan = choose<ConvPlan>(kernel, {shape, machine});
  if (plan.tiles * plan.column_workers > most_items) throw Error("the tensor is too large");
  if (packed_chunks(shape, plan) > most_items / 2) throw Error("the weight is too large");
  return plan;
}

WeightGradientPlan plan_weight_gradient(const ConvShape& shape, const Machine& machine,
                                        bool has_rider) {
  const auto plan =
      choose<WeightGradientPlan>(Planned::weight_gradient, {shape, machine, has_rider});
  if (shape.batch * plan.length_stages > most_items || plan.patches > most_items)
    throw Error("the tensor is too large");
  return plan;
}

void steer(const Steering& steering) {
  if (steering.multiprocessors < 0) throw Error("multiprocessors must not be negative");
  const auto& [forward, input_gradient, weight_gradient] = steering.wanted;
  std::array kernels{parse_wanted<ConvPlan>(forward), parse_wanted<ConvPlan>(input_gradient),
                     parse_wanted<WeightGradientPlan>(weight_gradient)};
  const std::scoped_lock lock(steering_mutex);
  steered_kernels = std::move(kernels);
  steered_multiprocessors = steering.multiprocessors;
  is_steered = true;
}

void stop_steering() {
  is_steered = false;
  steered_multiprocessors = 0;
}

bool is_steering() { return is_steered; }

Decision last_decision(Planned kernel) {
  const std::scoped_lock lock(steering_mutex);
  return state_of(kernel).decision;
}

std::vector<std::string> offered_plans(Planned kernel) {
  const Decision decision = last_decision(kernel);
  std::vector<std::string> offered;
  if (decision.chosen.empty()) return offered;
  const auto add = [&](const auto& plan) {
    if (std::string words = describe(plan); std::ranges::count(offered, words) == 0)
      offered.push_back(std::move(words));
  };
  if (kernel == Planned::weight_gradient) {
    for_each_plan<WeightGradientPlan>(decision.request, add);
  } else {
    for_each_plan<ConvPlan>(decision.request, add);
  }
  return offered;
}

Machine steered(Machine machine) {
  if (const int count = steered_multiprocessors; count > 0) machine.multiprocessors = count;
  return machine;
}

}  // namespace atrous::plan
