#include "graph/plan.hpp"

#include <span>
#include <utility>

#include "backends.hpp"
#include "graph/arena.hpp"
#include "graph/refuse.hpp"

namespace atrous::graph {
namespace {

using Home = Storage::Home;

constexpr int64_t row_alignment = 64;
/// Far more than any memory, and far from overflow.
constexpr double max_workspace_bytes = 0x1p56;

std::span<const Operation> operations_of(const Plan& plan, const Launch& launch) {
  return std::span(plan.program->operations).subspan(launch.first, launch.count);
}

void check_size(const Plan& plan) {
  const int64_t batch = plan.shape.batch;
  if (batch < 0 || batch > max_length)
    refuse("batch must be 0 to ", max_length, ", but is ", batch);
  double elements = 0;
  for (const Operation& operation : plan.program->operations) {
    const int64_t row = plan.ranges.needed(operation.result).size() + row_alignment;
    elements += static_cast<double>(plan.program->channels[operation.result] * row);
  }
  if (elements * static_cast<double>(batch) * sizeof(float) > max_workspace_bytes) {
    refuse("the network's tensors are too large");
  }
}

/// A result goes straight to an output that is all that is needed of it.
void place_inputs_and_outputs(Plan& plan) {
  const Program& program = *plan.program;
  for (std::size_t i = 0; i < program.inputs.size(); ++i) {
    plan.storage[program.inputs[i]] = {.home = Home::input, .place = i};
  }
  for (std::size_t i = 0; i < program.outputs.size(); ++i) {
    const View output = program.outputs[i];
    Storage& storage = plan.storage[output.tensor];
    if (storage.home == Home::nowhere &&
        plan.ranges.needed(output.tensor) == plan.ranges.extent(output)) {
      storage = {.home = Home::output, .place = i, .first = output.left};
    }
  }
}

/// For each tensor, the last launch that reads it. Outputs are read after all launches.
std::vector<std::size_t> find_last_readers(const Plan& plan) {
  std::vector<std::size_t> last(plan.storage.size());
  for (std::size_t i = 0; i < plan.launches.size(); ++i) {
    for (const Operation& operation : operations_of(plan, plan.launches[i])) {
      operation.for_each_operand([&](View view) { last[view.tensor] = i; });
    }
  }
  for (const View& output : plan.program->outputs) last[output.tensor] = plan.launches.size();
  return last;
}

void place_in_arena(Plan& plan, int tensor, Arena& arena) {
  const int64_t element_bytes = size_of(plan.shape.type);
  const Range needed = plan.ranges.needed(tensor);
  const int64_t row_bytes = round_up(needed.size() * element_bytes, row_alignment);
  plan.storage[tensor] = {
      .home = Home::arena,
      .place = arena.take(plan.shape.batch * plan.program->channels[tensor] * row_bytes),
      .first = needed.first,
      .channel_stride = row_bytes / element_bytes};
}

void place_intermediates(Plan& plan) {
  const std::vector<std::size_t> last_readers = find_last_readers(plan);
  Arena arena;
  for (std::size_t i = 0; i < plan.launches.size(); ++i) {
    const std::span<const Operation> operations = operations_of(plan, plan.launches[i]);
    for (const Operation& operation : operations) {
      if (plan.storage[operation.result].home == Home::nowhere) {
        place_in_arena(plan, operation.result, arena);
      }
    }
    for (const Operation& operation : operations) {
      operation.for_each_operand([&](View view) {
        const Storage& storage = plan.storage[view.tensor];
        if (storage.home == Home::arena && last_readers[view.tensor] == i) {
          arena.release(storage.place);
        }
      });
    }
  }
  plan.arena_bytes = arena.size();
}

std::size_t measure_scratch(const Plan& plan, const Context& context) {
  const Kernels& kernels = selected_kernels(context);
  std::size_t bytes = 0;
  for (const Launch& launch : plan.launches) {
    const Operation& operation = plan.program->operations[launch.first];
    if (!operation.layer) continue;
    const Problem problem = plan.problem_of(plan.program->layers[*operation.layer], operation);
    bytes = std::max(bytes, kernels.forward_workspace_bytes(problem, context));
  }
  return bytes;
}

}  // namespace

Plan::Plan(std::shared_ptr<const Program> shared_program, const NetworkShape& network_shape,
           const Context& context)
    : program(std::move(shared_program)),
      shape(network_shape),
      backend(selected_backend(context)),
      shared_memory_limit(context.shared_memory_limit),
      ranges(*program, shape.lengths),
      storage(program->nodes.size()) {
  check_size(*this);
  if (shape.batch == 0) return;
  for (int i = 0; i < std::ssize(program->operations); ++i) launches.push_back({.first = i});
  place_inputs_and_outputs(*this);
  place_intermediates(*this);
  scratch_bytes = measure_scratch(*this, context);
}

Problem Plan::problem_of(const Layer& layer, const Operation& operation) const {
  const Range window = ranges.window(layer, operation);
  const Range read = intersection(window, ranges.extent(operation.x));
  Problem problem = graph::problem_of(layer, read.size());
  problem.batch = shape.batch;
  problem.pad_left = read.first - window.first;
  problem.pad_right = window.end - read.end;
  problem.type = shape.type;
  problem.allow_tf32 = shape.allow_tf32;
  return problem;
}

bool Plan::is_copied(std::size_t output) const {
  const Storage& place = storage[program->outputs[output].tensor];
  return place.home != Home::output || place.place != output;
}

}  // namespace atrous::graph
