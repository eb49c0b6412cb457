#include "graph/run.hpp"

#include "backends.hpp"
#include "graph/passes.hpp"
#include "graph/refuse.hpp"
#include "graph/weights.hpp"
#include "pass_kernels.hpp"
#include "validate.hpp"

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

class Runner {
 public:
  Runner(const Plan& plan, const NetworkArgs& args, const Context& context)
      : plan_(plan),
        program_(*plan.program),
        args_(args),
        arena_(static_cast<std::byte*>(context.workspace)),
        packed_(arena_ + plan.arena_bytes + plan.derived_bytes),
        weights_(program_, args.weights, plan.shape.type, arena_ + plan.arena_bytes),
        context_(context),
        kernels_(selected_kernels(context)) {
    context_.workspace = packed_ + plan.packed_bytes;
    context_.workspace_bytes = plan.scratch_bytes;
  }

  void run() const {
    if (!weights_.derivations.empty()) {
      pass_kernels(plan_.backend).derive(weights_.derivations, context_);
    }
    const std::vector<chain::Packing> packings = list_packings();
    if (!packings.empty()) plan_.chain_kernels->pack(packings, context_);
    std::span<const chain::Packing> unused = packings;
    bool follows_half = false;
    for (const Launch& launch : plan_.launches) {
      if (launch.chain) {
        const chain::Job job = job_of(*launch.chain, unused.first(launch.count));
        if (launch.chain->is_halved) {
          run_halves(job, follows_half);
        } else {
          run_chain(job);
        }
        unused = unused.subspan(launch.count);
      } else {
        run_alone(program_.operations[launch.first]);
      }
      follows_half = launch.chain && launch.chain->is_halved;
    }
    for (std::size_t i = 0; i < program_.outputs.size(); ++i) {
      if (plan_.is_copied(i)) copy_output(plan_, i, args_, arena_, context_);
    }
  }

 private:
  /// Of all chains' steps, in order.
  [[nodiscard]] std::vector<chain::Packing> list_packings() const {
    std::vector<chain::Packing> packings;
    std::byte* packed = packed_;
    for (const Launch& launch : plan_.launches) {
      for (int i = 0; launch.chain && i < launch.count; ++i) {
        const int layer = program_.operations[launch.first + i].layer.value_or(0);
        const chain::WeightLayout& layout = launch.chain->job.details[i].layout;
        packings.push_back({&program_.layers[layer], &weights_.of_layers[layer], layout, packed});
        packed += chain::packed_bytes(layout);
      }
    }
    return packings;
  }

  [[nodiscard]] chain::Job job_of(const ChainLaunch& launch,
                                  std::span<const chain::Packing> packings) const {
    chain::Job job = launch.job;
    job.packed = packings.front().packed;
    for (int i = 0; i < job.step_count; ++i) job.details[i].weight = packings[i].weights->weight;
    for (int i = 0; i < job.transfer_count; ++i) {
      const Storage& storage = plan_.storage[launch.tensors[i]];
      chain::Transfer& transfer = job.transfers[i];
      transfer.signal = signal({launch.tensors[i]}, storage.first);
      transfer.origin -= storage.first;
      transfer.is_interleaved = storage.is_interleaved;
    }
    return job;
  }

  void run_chain(const chain::Job& job) const { plan_.chain_kernels->run(job, context_); }

  void run_halves(chain::Job job, bool follows_half) const {
    const auto batch = static_cast<int>(plan_.shape.batch);
    const int sample_tiles = job.tiles / batch;
    job.tiles = batch / 2 * sample_tiles;
    job.is_independent = follows_half;
    run_chain(job);
    job.first_sample = batch / 2;
    job.tiles = (batch - batch / 2) * sample_tiles;
    job.is_independent = true;
    run_chain(job);
  }

  void run_alone(const Operation& operation) const {
    if (!operation.layer) return run_pass(plan_, operation, args_, arena_, context_);
    const Layer& layer = program_.layers[*operation.layer];
    const Problem problem = plan_.problem_of(layer, operation);
    const int64_t first = plan_.ranges.needed(operation.result).first;
    ForwardArgs args = forward_args(weights_.of_layers[*operation.layer]);
    args.x = signal(operation.x, first - layer.pad_left + problem.pad_left);
    if (operation.addend) args.residual = signal(*operation.addend, first);
    args.y = signal({operation.result}, first);
    kernels_.forward(problem, args, context_);
  }

  [[nodiscard]] MutableSignal signal(View view, int64_t first) const {
    return plan_.signal(view, first, args_, arena_);
  }

  const Plan& plan_;
  const Program& program_;
  const NetworkArgs& args_;
  std::byte* arena_;
  std::byte* packed_;
  ProgramWeights weights_;
  Context context_;
  const Kernels& kernels_;
};

}  // namespace

void run(const Plan& plan, const NetworkArgs& args, const Context& context) {
  check(plan, args, context);
  if (plan.shape.batch > 0) Runner(plan, args, context).run();
}

}  // namespace atrous::graph
