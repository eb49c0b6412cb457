// The public classes, and their checks.
#include "atrous/training.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "graph/refuse.hpp"
#include "training/parameters.hpp"
#include "training/run.hpp"
#include "validate.hpp"

namespace atrous {
namespace {

using graph::refuse;
using training::Plan;
using training::Rehearsal;
using training::Run;
using Home = training::Storage::Home;

void check_count(const char* name, std::size_t given, std::size_t wanted) {
  if (given != wanted) refuse("training takes ", wanted, " ", name, ", but got ", given);
}

bool keeps_input(const Plan& plan, std::size_t input) {
  return plan.storage[plan.program->inputs.at(input)].is_kept;
}

bool keeps_output(const Plan& plan, std::size_t output) {
  const training::Storage& storage = plan.storage[plan.program->outputs.at(output).tensor];
  return storage.is_kept && storage.home == Home::output && storage.index == output;
}

void check_both(const Plan& plan, const TrainingArgs& args, const Context& context) {
  const graph::Program& program = *plan.program;
  if (const Backend backend = selected_backend(context); backend != plan.backend) {
    refuse("the schedule is for ", name_of(plan.backend), ", not for ", name_of(backend));
  }
  check_count("inputs", args.network.inputs.size(), program.inputs.size());
  check_count("outputs", args.network.outputs.size(), program.outputs.size());
  check_count("sets of weights", args.network.weights.size(), program.parameters.size());
  check_count("saved blocks", args.saved.size(), plan.saved_bytes.size());
  graph::check_weights(program, args.network.weights);
  for (std::size_t i = 0; i < args.saved.size(); ++i) {
    const auto address = reinterpret_cast<std::uintptr_t>(args.saved[i]);
    if (plan.saved_bytes[i] > 0 && (address == 0 || address % workspace_alignment != 0)) {
      refuse("saved block ", i, " is missing, or not aligned to ", workspace_alignment, " bytes");
    }
  }
}

void check_draw(const Plan& plan, const MaskDraw& draw) {
  if (draw.input >= plan.goals.masks.size() || !plan.goals.masks[draw.input]) {
    refuse("input ", draw.input, " is drawn, but is not a mask");
  }
  const int mask = plan.program->inputs[draw.input];
  const int64_t values = plan.shape.batch * plan.program->channels[mask] * plan.length_of({mask});
  if (draw.streams < 1 || values > std::numeric_limits<int>::max()) {
    refuse("a drawn mask needs at least one stream, and fewer than 2^31 values");
  }
}

void check_forward(const Plan& plan, const TrainingArgs& args, const Context& context) {
  check_both(plan, args, context);
  const auto is_absent = [](const auto& signal) { return signal.data == nullptr; };
  for (const MaskDraw& draw : args.draws) check_draw(plan, draw);
  for (std::size_t i = 0; i < args.network.inputs.size(); ++i) {
    const bool is_drawn = std::ranges::count(args.draws, i, &MaskDraw::input) > 0;
    if (is_absent(args.network.inputs[i]) && !is_drawn) refuse("an input is missing");
  }
  if (std::ranges::any_of(args.network.outputs, is_absent)) refuse("an output is missing");
  if (!args.updates.empty())
    check_count("updates", args.updates.size(), args.network.weights.size());
  for (const auto& [mean, var, batches_tracked, momentum] : args.updates) {
    if (is_absent(mean) != is_absent(var)) {
      refuse("running_mean and running_var must be given together");
    }
    if (!is_absent(mean) && !momentum && batches_tracked == nullptr) {
      refuse("a cumulative average (no momentum) needs batches_tracked");
    }
  }
}

void check_targets(const Plan& plan, std::size_t set, LayerGradients targets) {
  if (training::has_any(targets) && !plan.goals.weights[set]) {
    refuse("set of weights ", set, " has a gradient, but is not among the goals");
  }
  for (const graph::Parameter& parameter : plan.program->parameters[set]) {
    if (const auto member = training::gradient_member(parameter.member)) targets.*member = {};
  }
  if (training::has_any(targets)) {
    refuse("set of weights ", set, " has a gradient for an array that its node does not take");
  }
}

void check_backward(const Plan& plan, const TrainingArgs& args, const GradientArgs& gradients,
                    const Context& context) {
  check_both(plan, args, context);
  const auto& [inputs, weights, outputs] = args.network;
  check_count("gradients of outputs", gradients.outputs.size(), outputs.size());
  check_count("gradients of inputs", gradients.inputs.size(), inputs.size());
  check_count("sets of gradients", gradients.weights.size(), weights.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].data == nullptr && keeps_input(plan, i)) refuse("input ", i, " is missing");
    if (gradients.inputs[i].data != nullptr && !plan.goals.inputs[i]) {
      refuse("input ", i, " has a gradient, but is not among the goals");
    }
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].data == nullptr && keeps_output(plan, i)) refuse("output ", i, " is missing");
  }
  for (std::size_t i = 0; i < weights.size(); ++i) check_targets(plan, i, gradients.weights[i]);
}

std::shared_ptr<const graph::Program> lowered(const Graph& graph,
                                              std::span<const std::int64_t> node_lengths,
                                              const TrainingGoals& goals) {
  return std::make_shared<graph::Program>(training::lower(graph, node_lengths, goals));
}

Rehearsal rehearse_forward(const Plan& plan, const TrainingArgs& args, const Context& context) {
  check_forward(plan, args, context);
  Run run(plan, args, context);
  run_forward(run);
  return run.end_rehearsal();
}

/// Only references have multipliers, and they come first.
Rehearsal run_backward(const Plan& plan, const TrainingArgs& args, const GradientArgs& gradients,
                       const Context& context, std::optional<Rehearsal> rehearsed = {}) {
  std::optional<Plan> of_references;
  if (plan.rescales()) {
    of_references.emplace(plan).shape.batch -= plan.shape.batch / (plan.goals.references + 1);
  }
  Run run(of_references ? *of_references : plan, args, context, std::move(rehearsed));
  training::run_backward(run, gradients);
  return run.end_rehearsal();
}

}  // namespace

TrainingNetwork::TrainingNetwork(const Graph& graph)
    : program_(lowered(graph, {}, {})),
      copying_program_(lowered(graph, {}, {.copies_weights = true})) {}

TrainingSchedule TrainingNetwork::schedule(const NetworkShape& shape, const TrainingGoals& goals,
                                           const Context& context) const {
  const Graph& graph = program_->graph;
  const auto lengths = graph::measure_lengths(graph.nodes, program_->node_channels, shape.lengths);
  auto program = goals.copies_weights ? copying_program_ : program_;
  if (goals.references > 0 || !goals.masks.empty() || graph::stretches(graph, lengths))
    program = lowered(graph, lengths, goals);
  const NetworkKernels& kernels = network_kernels(selected_backend(context));
  return TrainingSchedule(
      std::make_shared<Plan>(std::move(program), shape, goals, context, kernels));
}

TrainingSchedule::TrainingSchedule(std::shared_ptr<const Plan> plan) : plan_(std::move(plan)) {}

std::vector<Schedule::OutputShape> TrainingSchedule::output_shapes() const {
  std::vector<Schedule::OutputShape> shapes;
  for (const graph::View& view : plan_->program->outputs) {
    shapes.push_back({view.channels, plan_->length_of(view)});
  }
  return shapes;
}

const std::vector<std::size_t>& TrainingSchedule::saved_bytes() const { return plan_->saved_bytes; }

bool TrainingSchedule::keeps_input(std::size_t input) const {
  return atrous::keeps_input(*plan_, input);
}

bool TrainingSchedule::keeps_output(std::size_t output) const {
  return atrous::keeps_output(*plan_, output);
}

std::size_t TrainingSchedule::forward_workspace_bytes(const TrainingArgs& args,
                                                      const Context& context) const {
  return rehearse_forward(*plan_, args, context).workspace_bytes();
}

void TrainingSchedule::forward(const TrainingArgs& args, const Context& context) const {
  Rehearsal rehearsal = rehearse_forward(*plan_, args, context);
  validate_workspace(context, rehearsal.workspace_bytes());
  Run run(*plan_, args, context, std::move(rehearsal));
  run_forward(run);
}

std::size_t TrainingSchedule::backward_workspace_bytes(const TrainingArgs& args,
                                                       const GradientArgs& gradients,
                                                       const Context& context) const {
  check_backward(*plan_, args, gradients, context);
  return run_backward(*plan_, args, gradients, context).workspace_bytes();
}

void TrainingSchedule::backward(const TrainingArgs& args, const GradientArgs& gradients,
                                const Context& context) const {
  check_backward(*plan_, args, gradients, context);
  Rehearsal rehearsal = run_backward(*plan_, args, gradients, context);
  validate_workspace(context, rehearsal.workspace_bytes());
  run_backward(*plan_, args, gradients, context, std::move(rehearsal));
}

}  // namespace atrous
