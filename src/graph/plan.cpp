#include "graph/plan.hpp"

#include <span>
#include <utility>

#include "backends.hpp"
#include "graph/arena.hpp"
#include "graph/by_sample.hpp"
#include "graph/chain.hpp"
#include "graph/cost_model.hpp"
#include "graph/passes.hpp"
#include "graph/refuse.hpp"
#include "graph/weights.hpp"
#include "graph/wide_program.hpp"
#include "pass_kernels.hpp"

namespace atrous::graph {
namespace {

using Home = Storage::Home;

constexpr int64_t row_alignment = 64;
/// Far more than any memory, and far from overflow.
constexpr double max_workspace_bytes = 0x1p56;

void check_size(const Plan& plan) {
  const int64_t batch = plan.shape.batch;
  if (batch < 0 || batch > max_length)
    refuse("batch must be 0 to ", max_length, ", but is ", batch);
  double elements = 0;
  for (const Operation& operation : plan.program->operations) {
    const int64_t row = plan.ranges.held(operation.result).size() + row_alignment;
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
    if (storage.home == Home::nowhere && program.has_all_channels(output) &&
        plan.ranges.needed(output.tensor) == plan.ranges.extent(output)) {
      storage = {.home = Home::output, .place = i, .first = output.left};
    }
  }
}

std::shared_ptr<const Program> choose_program(std::shared_ptr<const Program> program,
                                              const NetworkShape& shape, const Context& context,
                                              const NetworkKernels& kernels) {
  program = fit_to_lengths(std::move(program), shape.lengths);
  if ((!program->wide && !program->chained) || kernels.wide(context) == nullptr ||
      !may_round(shape) || !fits_wide_kernel(*program, shape)) {
    return program;
  }
  const std::shared_ptr<const Program>& usual = program->wide ? program->wide : program;
  const ChainKernels* const chains = kernels.chains(context);
  if (!program->chained || chains == nullptr) return usual;
  const auto cycles_of = [&](const Program& candidate) {
    const Ranges ranges(candidate, shape.lengths);
    if (!fits_chains(candidate, ranges, shape)) return never;
    return cut(candidate, ranges, shape, chains->machine(context)).cycles;
  };
  const bool has_samples = shape.batch > 0;
  return has_samples && cycles_of(*program->chained) < cycles_of(*usual) ? program->chained : usual;
}

void list_launches(Plan& plan, const Context& context) {
  const Program& program = *plan.program;
  const bool may_chain = plan.chain_kernels != nullptr && may_round(plan.shape) &&
                         fits_chains(program, plan.ranges, plan.shape);
  const auto [segments, cycles] =
      may_chain ? cut(program, plan.ranges, plan.shape, plan.chain_kernels->machine(context))
                : Cut{each_alone(program), never};
  plan.cycles = cycles;
  for (const Segment& segment : segments) {
    const auto is_idle = [&](const Operation& operation) {
      return plan.ranges.needed(operation.result).is_empty();
    };
    if (std::ranges::all_of(plan.operations_of({segment.first, segment.count}), is_idle)) {
      for (int i = 0; i < segment.count; ++i) plan.launches.push_back({segment.first + i});
      continue;
    }
    Launch& launch = plan.launches.emplace_back();
    launch = {.first = segment.first, .count = segment.count};
    if (!segment.tiling) continue;
    launch.chain =
        std::make_unique<ChainLaunch>(program, plan.ranges, plan.shape, segment, *segment.tiling);
    plan.packed_bytes += launch.chain->packed_bytes;
  }
  if (!program.blocked_phases.empty())
    add_wide_launches(plan, plan.wide_kernels->multiprocessors(context));
}

/// Whether only chains touch each tensor, and not as a mask.
std::vector<bool> find_interleaved(const Plan& plan) {
  std::vector<bool> is_interleaved(plan.storage.size(), true);
  for (const Launch& launch : plan.launches) {
    for (const Operation& operation : plan.operations_of(launch)) {
      operation.chained.for_each([&](const Step& step) {
        if (step.operand) is_interleaved[step.operand->tensor] = false;
      });
      if (launch.chain || launch.is_owners) continue;
      operation.for_each_operand([&](View view) { is_interleaved[view.tensor] = false; });
      is_interleaved[operation.result] = false;
    }
  }
  for (const View& output : plan.program->outputs) is_interleaved[output.tensor] = false;
  return is_interleaved;
}

bool is_halved(const Launch& launch) { return launch.chain && launch.chain->is_halved; }

std::size_t bytes_of(int64_t samples, const Storage& storage, DataType type) {
  return samples * storage.batch_stride * size_of(storage.is_interleaved ? DataType::f32 : type);
}

Storage place_in_arena(const Plan& plan, const Launch& launch, int tensor, bool is_interleaved,
                       Arena& arena) {
  const int64_t channels = plan.program->channels[tensor];
  const int64_t batch = plan.shape.batch;
  const DataType type = plan.shape.type;
  const Range held = plan.ranges.held(tensor);
  Storage storage{.home = Home::arena, .first = held.first, .is_interleaved = is_interleaved};
  if (plan.program->is_blocked(tensor)) {
    const int64_t phases = plan.program->blocked_phases[tensor];
    storage.channel_stride = round_up(ceil_div(held.size(), phases), 8);
    storage.batch_stride =
        wide::planes_of(channels, plan.shape.type) * phases * storage.channel_stride;
    storage.place = arena.take(plan.shape.batch * storage.batch_stride * wide::chunk_bytes);
    return storage;
  }
  if (is_interleaved) {
    storage.batch_stride = held.size() * chain::interleaved_width(static_cast<int>(channels));
  } else {
    storage.channel_stride = round_up(held.size(), row_alignment / size_of(type));
    storage.batch_stride = channels * storage.channel_stride;
  }
  storage.place = arena.take(bytes_of(batch, storage, type),
                             is_halved(launch) ? bytes_of(batch / 2, storage, type) : 0);
  return storage;
}

Storage place_moments(const Plan& plan, const Operation& operation, Arena& arena) {
  const Graph::Normalize& norm = operation.ending<Pass::Measure>()->norm;
  const bool is_by_position = norm.statistics == Statistics::position;
  const int64_t count = is_by_position ? plan.ranges.needed(operation.result).size() : norm.groups;
  return {.home = Home::arena,
          .place = arena.take(plan.shape.batch * count * sizeof(pass::Moments))};
}

/// A launch's second half still reads while the next one's first half writes.
void release_operands(const Plan& plan, const Launch& launch, Arena& arena) {
  arena.settle();
  for (const Operation& operation : plan.operations_of(launch)) {
    operation.for_each_operand([&](View view) {
      const Storage& storage = plan.storage[view.tensor];
      const bool is_over = plan.program->last_readers[view.tensor] < launch.first + launch.count;
      if (storage.home != Home::arena || !is_over) return;
      if (!is_halved(launch)) return arena.release(storage.place);
      arena.release_partly(storage.place, bytes_of(plan.shape.batch / 2, storage, plan.shape.type));
    });
  }
}

void place_intermediates(Plan& plan, std::span<const int> exposed) {
  std::vector<bool> is_interleaved = find_interleaved(plan);
  for (const int tensor : exposed) is_interleaved[tensor] = false;
  Arena arena;
  for (const Launch& launch : plan.launches) {
    const std::span<const Operation> operations = plan.operations_of(launch);
    for (int i = 0; i < launch.count; ++i) {
      const int result = operations[i].result;
      const bool is_stored =
          launch.chain
              ? launch.chain->job.steps[i].store != chain::no_transfer
              : plan.program->last_readers[result] >= launch.first + launch.count || !launch.wide;
      if (operations[i].ending<Pass::Measure>() != nullptr) {
        plan.storage[result] = place_moments(plan, operations[i], arena);
      } else if (is_stored && plan.storage[result].home == Home::nowhere) {
        plan.storage[result] = place_in_arena(plan, launch, result, is_interleaved[result], arena);
      }
    }
    release_operands(plan, launch, arena);
  }
  plan.arena_bytes = arena.size();
}

}  // namespace

Plan::Plan(std::shared_ptr<const Program> shared_program, const NetworkShape& network_shape,
           const Context& context, const NetworkKernels& network_kernels)
    : Plan(choose_program(std::move(shared_program), network_shape, context, network_kernels),
           network_shape, Ranges(), context, network_kernels) {
  ranges = Ranges(*program, shape.lengths);
  place_inputs_and_outputs(*this);
  lay_out(context);
  if (context.device == Device::cpu && chain_kernels == nullptr) {
    source_reading = choose_source_reading(*program, ranges, shape.batch);
  }
  if (shape.batch > 0) derived_bytes = graph::derived_bytes(*program, shape.type, source_reading);
  if (context.device != Device::cpu || chain_kernels != nullptr || wide_kernels != nullptr) return;
  of_one_sample = plan_one_sample(*this, context);
  if (of_one_sample) arena_bytes = scratch_bytes = 0;
}

Plan::Plan(std::shared_ptr<const Program> shared_program, NetworkShape network_shape,
           Ranges part_ranges, const Context& context, const NetworkKernels& network_kernels)
    : program(std::move(shared_program)),
      shape(std::move(network_shape)),
      backend(selected_backend(context)),
      shared_memory_limit(context.shared_memory_limit),
      kernels(&network_kernels),
      chain_kernels(network_kernels.chains(context)),
      wide_kernels(network_kernels.wide(context)),
      ranges(std::move(part_ranges)),
      storage(program->channels.size()) {}

void Plan::lay_out(const Context& context, std::span<const int> exposed) {
  check_size(*this);
  if (shape.batch == 0) return;
  list_launches(*this, context);
  for (Launch& launch : launches) {
    launch.is_owners = std::ranges::binary_search(owners_operations, launch.first);
  }
  place_intermediates(*this, exposed);
  for (const Launch& launch : launches) {
    if (launch.chain || launch.is_owners) continue;
    scratch_bytes =
        std::max(scratch_bytes, scratch_bytes_of(program->operations[launch.first], context));
  }
}

std::size_t Plan::scratch_bytes_of(const Operation& operation, const Context& context) const {
  if (ranges.needed(operation.result).is_empty()) return 0;
  if (operation.layer) {
    const Problem problem = problem_of(program->layer_of(operation), operation);
    return selected_kernels(context).forward_workspace_bytes(problem, context);
  }
  if (operation.ending<Pass::Measure>() == nullptr) return 0;
  return pass_kernels(backend).workspace_bytes(measure_of(*this, operation));
}

Problem Plan::problem_of(const Layer& layer, const Operation& operation) const {
  const Range window = ranges.window(layer, operation);
  const Range read = intersection(window, ranges.extent(operation.x));
  Problem problem = graph::problem_of(layer, read.size());
  problem.batch = shape.batch;
  problem.pad_left = read.first - window.first;
  problem.pad_right = window.end - read.end;
  problem.type = shape.type;
  problem.allow_tf32 = shape.allow_tf32 && !is_exact(*program, operation);
  return problem;
}

MutableSignal Plan::signal(View view, int64_t first, const NetworkArgs& args,
                           std::byte* arena) const {
  const Storage& stored = storage[view.tensor];
  MutableSignal signal;
  if (stored.home == Home::input) {
    const Signal& input = args.inputs[stored.place];
    signal = {const_cast<void*>(input.data), input.batch_stride, input.channel_stride};
  } else if (stored.home == Home::output) {
    signal = args.outputs[stored.place];
  } else {
    signal = {arena + stored.place, stored.batch_stride, stored.channel_stride};
  }
  const int64_t offset =
      view.first_channel * signal.channel_stride + view.left + first - stored.first;
  signal.data = static_cast<std::byte*>(signal.data) + offset * size_of(shape.type);
  return signal;
}

bool Plan::is_copied(std::size_t output) const {
  const Storage& place = storage[program->outputs[output].tensor];
  return place.home != Home::output || place.place != output;
}

}  // namespace atrous::graph
