#include "graph/runner.hpp"

#include <utility>

#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"
#include "graph/passes.hpp"
#include "graph/weights.hpp"

namespace atrous::graph {
namespace {

/// Norm::running only reads its statistics.
ForwardArgs forward_args(const LayerWeights& weights) {
  const auto read_only = [](Array array) {
    return MutableArray{const_cast<void*>(array.data), array.type};
  };
  return {.weight = weights.weight,
          .bias = weights.bias,
          .gamma = weights.gamma,
          .beta = weights.beta,
          .running_mean = read_only(weights.running_mean),
          .running_var = read_only(weights.running_var)};
}

template <class Void>
std::vector<BasicSignal<Void>> of_sample(std::span<const BasicSignal<Void>> signals, int64_t sample,
                                         DataType type) {
  std::vector<BasicSignal<Void>> moved(signals.begin(), signals.end());
  for (auto& signal : moved) signal.data = cpu::Tile{{sample, 1}, {}}.of(signal, type, 0).data;
  return moved;
}

}  // namespace

Runner::Runner(const Plan& plan, const NetworkArgs& args, std::span<const LayerWeights> of_layers,
               Memory memory, const Context& context, LayerRoute route, Unmade unmade)
    : plan_(plan),
      program_(*plan.program),
      args_(args),
      of_layers_(of_layers),
      memory_(memory),
      context_{.device = context.device,
               .backend = plan.backend,
               .workspace = memory.scratch,
               .workspace_bytes = plan.scratch_bytes,
               .stream = context.stream,
               .shared_memory_limit = context.shared_memory_limit},
      route_(std::move(route)),
      unmade_(unmade) {
  // A copy of the caller's function might allocate.
  if (context.parallel_for) context_.parallel_for = std::cref(context.parallel_for);
}

void Runner::pack() const {
  std::vector<chain::Packing> packings;
  std::byte* packed = memory_.packed;
  for (const Launch& launch : plan_.launches) {
    for (int i = 0; launch.chain && i < launch.count; ++i) {
      const int layer = program_.operations[launch.first + i].layer.value_or(0);
      const chain::WeightLayout& layout = launch.chain->job.details[i].layout;
      packings.push_back({&program_.layers[layer], &of_layers_[layer], layout, packed});
      packed += chain::packed_bytes(layout);
    }
  }
  if (!packings.empty()) plan_.chain_kernels->pack(packings, context_);
  pack_wide_weights(plan_, args_, memory_.packed, context_);
}

void Runner::run(const AfterLaunch& after) const {
  const std::byte* packed = memory_.packed;
  bool follows_half = false;
  for (const Launch& launch : plan_.launches) {
    const bool is_halved = launch.chain && launch.chain->is_halved;
    if (is_halved) {
      run_halves(job_of(launch, packed), follows_half);
    } else if (launch.chain) {
      plan_.chain_kernels->run(job_of(launch, packed), context_);
    } else if (launch.wide) {
      run_wide_launch(plan_, launch, args_, memory_.arena, memory_.packed, context_);
    } else if (!launch.is_owners) {
      run_alone(program_.operations[launch.first]);
    }
    if (launch.chain) packed += launch.chain->packed_bytes;
    const bool is_followed = after && after(launch);
    follows_half = is_halved && !is_followed;
  }
}

void Runner::run_alone(const Operation& operation) const {
  if (plan_.ranges.needed(operation.result).is_empty()) return;
  if (!operation.layer) return run_pass(plan_, operation, args_, memory_.arena, context_);
  const Layer& layer = program_.layers[*operation.layer];
  const Problem problem = plan_.problem_of(layer, operation);
  const int64_t first = plan_.ranges.needed(operation.result).first;
  ForwardArgs args = forward_args(of_layers_[*operation.layer]);
  args.x = signal(operation.x, first - layer.pad_left + problem.pad_left);
  if (operation.addend) args.residual = signal(*operation.addend, first);
  args.y = signal({operation.result}, first);
  if (route_ && route_(problem, args, context_)) return;
  const auto unmade = unmade_.empty() ? std::nullopt : unmade_[*operation.layer];
  kernels_for(unmade, context_)->forward(problem, args, context_);
}

void Runner::run_all() const {
  if (const Plan* const one = plan_.of_one_sample.get()) {
    return cpu::run_tasks(context_, plan_.shape.batch, static_cast<int64_t>(one->arena_bytes),
                          [&](int64_t sample) { run_sample(*one, sample); });
  }
  run();
  for (std::size_t i = 0; i < program_.outputs.size(); ++i) {
    if (plan_.is_copied(i)) copy_output(plan_, i, args_, memory_.arena, context_);
  }
}

void Runner::run_sample(const Plan& one, int64_t sample) const {
  const auto inputs = of_sample(args_.inputs, sample, one.shape.type);
  const auto outputs = of_sample(args_.outputs, sample, one.shape.type);
  const auto floats = ceil_div(one.arena_bytes + one.scratch_bytes, sizeof(float));
  auto* const arena = reinterpret_cast<std::byte*>(
      cpu::thread_scratch(static_cast<int64_t>(floats), cpu::ScratchUser::sample));
  const Memory memory{.arena = arena, .scratch = arena + one.arena_bytes};
  Runner(one, {inputs, args_.weights, outputs}, of_layers_, memory, {}, route_, unmade_).run_all();
}

chain::Job Runner::job_of(const Launch& launch, const std::byte* packed) const {
  chain::Job job = launch.chain->job;
  job.packed = packed;
  job.gate_words = memory_.gate_words;
  for (int i = 0; i < job.step_count; ++i) {
    const int layer = program_.operations[launch.first + i].layer.value_or(0);
    job.details[i].weight = of_layers_[layer].weight;
  }
  for (int i = 0; i < job.transfer_count; ++i) {
    const int tensor = launch.chain->tensors[i];
    const Storage& storage = plan_.storage[tensor];
    chain::Transfer& transfer = job.transfers[i];
    transfer.signal = signal({tensor}, storage.first);
    transfer.origin -= storage.first;
    transfer.is_interleaved = storage.is_interleaved;
  }
  for (std::size_t i = 0; i < launch.chain->pointwise.size(); ++i) {
    bind(job.pointwise.list[i], launch.chain->pointwise[i]);
  }
  return job;
}

void Runner::bind(chain::Pointwise& pointwise, PointwiseSource source) const {
  if (const auto& mask = source.step->operand) {
    const MutableSignal first = signal(*mask, source.first_position);
    pointwise.data = first.data;
    pointwise.type = plan_.shape.type;
    pointwise.batch_stride = first.batch_stride;
  } else if (const auto& index = source.step->weights) {
    const LayerWeights& weights = args_.weights[*index];
    pointwise.data = weights.weight.data;
    pointwise.type = weights.weight.type;
    pointwise.beta_data = weights.beta.data;
    pointwise.beta_type = weights.beta.type;
  }
}

void Runner::run_halves(chain::Job job, bool follows_half) const {
  const auto batch = static_cast<int>(plan_.shape.batch);
  const int sample_tiles = job.tiles / batch;
  job.tiles = batch / 2 * sample_tiles;
  job.is_independent = follows_half;
  plan_.chain_kernels->run(job, context_);
  job.first_sample = batch / 2;
  job.tiles = (batch - batch / 2) * sample_tiles;
  job.is_independent = true;
  plan_.chain_kernels->run(job, context_);
}

}  // namespace atrous::graph
