#include "graph/run.hpp"

#include "backends.hpp"
#include "graph/refuse.hpp"
#include "graph/runner.hpp"
#include "graph/weights.hpp"
#include "pass_kernels.hpp"
#include "validate.hpp"

namespace atrous::graph {
namespace {

void check_count(const char* name, std::size_t given, std::size_t wanted) {
  if (given != wanted) refuse("the network takes ", wanted, " ", name, ", but got ", given);
}

void check_signals(const NetworkArgs& args) {
  for (std::size_t i = 0; i < args.inputs.size(); ++i) {
    if (args.inputs[i].data == nullptr) refuse("input ", i, " is missing");
  }
  for (std::size_t i = 0; i < args.outputs.size(); ++i) {
    const void* const data = args.outputs[i].data;
    if (data == nullptr) refuse("output ", i, " is missing");
    const auto is_here = [&](const auto& signal) { return signal.data == data; };
    if (std::ranges::any_of(args.inputs, is_here) ||
        std::ranges::any_of(args.outputs.first(i), is_here)) {
      refuse("output ", i, " must not overlap an input or another output");
    }
  }
}

void check(const Plan& plan, const NetworkArgs& args, const Context& context) {
  const Program& program = *plan.program;
  if (const Backend backend = selected_backend(context); backend != plan.backend) {
    refuse("the schedule is for ", name_of(plan.backend), ", but the context selects ",
           name_of(backend));
  }
  if (context.shared_memory_limit != plan.shared_memory_limit) {
    refuse("the schedule is for a shared-memory limit of ", plan.shared_memory_limit,
           ", but the context has ", context.shared_memory_limit);
  }
  check_count("inputs", args.inputs.size(), program.inputs.size());
  check_count("outputs", args.outputs.size(), program.outputs.size());
  check_count("sets of weights", args.weights.size(), program.parameters.size());
  if (plan.shape.batch > 0) check_signals(args);
  check_weights(program, args.weights);
  validate_workspace(context, plan.workspace_bytes());
}

}  // namespace

void run(const Plan& plan, const NetworkArgs& args, const Context& context) {
  check(plan, args, context);
  if (plan.shape.batch == 0) return;
  auto* const arena = static_cast<std::byte*>(context.workspace);
  std::byte* const derived = arena + plan.arena_bytes;
  std::byte* const packed = derived + plan.derived_bytes;
  const ProgramWeights weights(*plan.program, args.weights, plan.shape.type, derived,
                               plan.source_reading);
  const Runner runner(plan, args, weights.of_layers,
                      {.arena = arena, .packed = packed, .scratch = packed + plan.packed_bytes},
                      context, {}, weights.unmade);
  if (!weights.derivations.empty()) pass_kernels(plan.backend).derive(weights.derivations, context);
  runner.pack();
  runner.run_all();
}

}  // namespace atrous::graph
