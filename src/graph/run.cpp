#include "graph/run.hpp"

#include "backends.hpp"
#include "graph/refuse.hpp"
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
  check_count("sets of weights", args.weights.size(), program.layers.size());
  if (plan.shape.batch > 0) check_signals(args);
  for (std::size_t i = 0; i < program.layers.size(); ++i) {
    check_part("layer", i, [&] {
      validate(problem_of(program.layers[i], max_length), forward_args(args.weights[i]));
    });
  }
  validate_workspace(context, plan.workspace_bytes());
}

class Runner {
 public:
  Runner(const Plan& plan, const NetworkArgs& args, const Context& context)
      : plan_(plan),
        program_(*plan.program),
        args_(args),
        arena_(static_cast<std::byte*>(context.workspace)),
        context_(context),
        kernels_(selected_kernels(context)) {
    context_.workspace = arena_ + plan.arena_bytes + plan.packed_bytes;
    context_.workspace_bytes = plan.scratch_bytes;
  }

  void run() const {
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
      if (!plan_.is_copied(i)) continue;
      const View output = program_.outputs[i];
      sum(output.tensor, plan_.ranges.extent(output).size(), signal(output.tensor, output.left), {},
          args_.outputs[i]);
    }
  }

 private:
  /// Of all chains' steps, in order.
  [[nodiscard]] std::vector<chain::Packing> list_packings() const {
    std::vector<chain::Packing> packings;
    std::byte* packed = arena_ + plan_.arena_bytes;
    for (const Launch& launch : plan_.launches) {
      for (int i = 0; launch.chain && i < launch.count; ++i) {
        const int layer = program_.operations[launch.first + i].layer.value_or(0);
        const chain::WeightLayout& layout = launch.chain->job.details[i].layout;
        packings.push_back({&program_.layers[layer], &args_.weights[layer], layout, packed});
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
      transfer.signal = signal(launch.tensors[i], storage.first);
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
    const Range needed = plan_.ranges.needed(operation.result);
    const MutableSignal result = signal(operation.result, needed.first);
    const auto aligned = [&](View view) { return signal(view.tensor, view.left + needed.first); };
    const Signal addend = operation.addend ? aligned(*operation.addend) : Signal{};
    if (!operation.layer) {
      return sum(operation.result, needed.size(), aligned(operation.x), addend, result);
    }
    const Layer& layer = program_.layers[*operation.layer];
    const Problem problem = plan_.problem_of(layer, operation);
    ForwardArgs args = forward_args(args_.weights[*operation.layer]);
    const Range window = plan_.ranges.window(layer, operation);
    args.x = signal(operation.x.tensor, window.first + problem.pad_left);
    args.residual = addend;
    args.y = result;
    kernels_.forward(problem, args, context_);
  }

  void sum(int tensor, int64_t length, Signal first, Signal second, MutableSignal result) const {
    plan_.kernels->sum({.batch = plan_.shape.batch,
                        .channels = program_.channels[tensor],
                        .length = length,
                        .type = plan_.shape.type,
                        .first = first,
                        .second = second,
                        .result = result},
                       context_);
  }

  /// A tensor from `position` on. Nothing writes to an input.
  [[nodiscard]] MutableSignal signal(int tensor, int64_t position) const {
    const Storage& storage = plan_.storage[tensor];
    MutableSignal signal;
    if (storage.home == Storage::Home::input) {
      const Signal& input = args_.inputs[storage.place];
      signal = {const_cast<void*>(input.data), input.batch_stride, input.channel_stride};
    } else if (storage.home == Storage::Home::output) {
      signal = args_.outputs[storage.place];
    } else {
      signal = {arena_ + storage.place, storage.batch_stride, storage.channel_stride};
    }
    const int64_t offset = (position - storage.first) * size_of(plan_.shape.type);
    signal.data = static_cast<std::byte*>(signal.data) + offset;
    return signal;
  }

  const Plan& plan_;
  const Program& program_;
  const NetworkArgs& args_;
  std::byte* arena_;
  Context context_;
  const Kernels& kernels_;
};

}  // namespace

void run(const Plan& plan, const NetworkArgs& args, const Context& context) {
  check(plan, args, context);
  if (plan.shape.batch > 0) Runner(plan, args, context).run();
}

}  // namespace atrous::graph
