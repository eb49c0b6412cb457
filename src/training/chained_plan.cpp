#include <map>
#include <ranges>
#include <utility>

#include "graph/cost_model.hpp"
#include "graph/rewrites.hpp"
#include "training/plan.hpp"

namespace atrous::training {
namespace {

using graph::Ranges;
using Home = graph::Storage::Home;

/// The gradients of a run's trained layers all exist at once.
constexpr int most_trained_layers = 8;

// What a layer alone costs in both directions, as shares of its forward pass:
constexpr float plain_share = 2;
constexpr float pre_share = 0.4F;  // Its gradient reads x.
constexpr float mid_share = 1.5F;  // Passes keep and apply its signs.
constexpr float least_gain = 1.1F;

bool can_chain(const Plan& plan, const Operation& operation) {
  if (!operation.layer) return false;
  const Program& program = *plan.program;
  const Layer& layer = program.layer_of(operation);
  const View x = operation.x;
  const auto& derivation = program.sources[*operation.layer].derivation;
  const auto maker = std::ranges::find(program.operations, x.tensor, &Operation::result);
  const bool is_of_phases = (derivation && derivation->is_transposed) ||
                            (maker != program.operations.end() && kind_of(*maker) == Kind::spread);
  const bool fits = std::max(layer.in_channels, layer.out_channels) <= chain::rows &&
                    layer.norm != Norm::batch && layer.post.is_identity() &&
                    std::max(layer.pre.slope, layer.mid.slope) <= 1 && !is_of_phases;
  // The transposed layer pads where this one crops, and can't crop where this one pads.
  const auto turns = [&](int64_t crop, int64_t pad) {
    return pad <= (crop == 0 ? graph::span_of(layer) : 0);
  };
  // The weights' gradients read what chains never store: a norm's result, and dy after `mid`.
  const bool is_bare = layer.norm == Norm::none && layer.mid.is_identity();
  // Storing every result takes a chain as long as the layer kernel takes in 16 bits.
  const bool may_train = is_bare && plan.shape.type == DataType::f32;
  return fits && program.has_all_channels(x) && turns(x.left, layer.pad_left) &&
         turns(x.right, layer.pad_right) &&
         (!operation.addend || program.is_whole(*operation.addend)) &&
         (may_train || !plan.trains(operation));
}

/// Builds both programs of one run, and plans them.
class RunPlanner {
 public:
  RunPlanner(Plan& plan, const std::vector<bool>& is_differentiated, int first, int count)
      : plan_(plan),
        program_(*plan.program),
        is_differentiated_(is_differentiated),
        run_{.first = first, .count = count},
        operations_(std::span(program_.operations).subspan(first, count)) {
    forward_.channels = program_.channels;
    forward_.layers = backward_.layers = program_.layers;
    forward_.operations.assign(operations_.begin(), operations_.end());
    forward_.gating = chain::Gating::records;
    backward_.gating = chain::Gating::replays;
    forward_.gates.resize(program_.layers.size());
    backward_.gates = forward_.gates;
    for (const Operation& operation : operations_) add_ends(operation);
    for (const Operation& operation : std::views::reverse(operations_)) transpose(operation);
    for (const auto& ends : {run_.found, run_.trained}) {
      for (const GradientOf end : ends) add_output(backward_, end.gradient);
    }
  }

  /// Empty unless it is faster. Only then it takes its notes.
  std::optional<ChainedRun> finish(const Context& context, const NetworkKernels& kernels) {
    if (backward_.operations.empty()) return std::nullopt;
    std::vector<Range> whole(lengths_.size());
    std::ranges::transform(lengths_, whole.begin(), [](int64_t size) { return Range{0, size}; });
    run_.forward = plan_part(std::move(forward_), plan_.ranges, context, kernels);
    run_.backward = plan_part(std::move(backward_), Ranges(lengths_, whole), context, kernels);
    const auto joins_layers = [](const graph::Launch& launch) { return launch.count > 1; };
    if (std::ranges::none_of(run_.forward->launches, joins_layers) && !run_.trained.empty()) {
      return std::nullopt;
    }
    const float chained = run_.forward->cycles + run_.backward->cycles;
    if (least_gain * chained > cycles_alone(kernels.chains(context)->machine(context))) {
      return std::nullopt;
    }
    run_.gates = plan_.take_note(gate_words_ * sizeof(std::uint16_t));
    run_.transposed_weights.resize(program_.layers.size());
    for (const Operation& operation : run_.backward->program->operations) {
      if (!operation.layer) continue;
      const Layer& layer = program_.layer_of(operation);
      run_.transposed_weights[*operation.layer] = plan_.take_note(
          layer.in_channels * layer.out_channels * layer.kernel_size * sizeof(float));
    }
    return std::move(run_);
  }

 private:
  [[nodiscard]] bool makes(int tensor) const {
    return std::ranges::count(operations_, tensor, &Operation::result) > 0;
  }

  static void add_output(Program& program, int tensor) {
    program.outputs.push_back(program.whole(tensor));
  }

  /// What the run takes and gives.
  void add_ends(const Operation& operation) {
    operation.for_each_operand([&](View view) {
      if (!makes(view.tensor) && std::ranges::count(forward_.inputs, view.tensor) == 0) {
        forward_.inputs.push_back(view.tensor);
      }
    });
    const int result = operation.result;
    const bool is_read_later = program_.last_readers[result] >= run_.first + run_.count;
    const bool is_saved = std::ranges::any_of(operations_, [&](const Operation& reader) {
      return reader.x.tensor == result && plan_.trains(reader);
    });
    if (is_read_later || is_saved) add_output(forward_, result);
    if (!is_read_later) return;
    backward_.inputs.push_back(sums_[result] = new_gradient(result));
    run_.given.push_back({result, sums_[result]});
  }

  int new_gradient(int tensor) {
    backward_.channels.push_back(program_.channels[tensor]);
    lengths_.push_back(plan_.length_of({tensor}));
    return static_cast<int>(lengths_.size()) - 1;
  }
  std::optional<View> take_sum(int tensor) {
    const auto sum = sums_.extract(tensor);
    return sum ? std::optional(backward_.whole(sum.mapped())) : std::nullopt;
  }
  /// Only the last term of a tensor from before the run leaves it.
  void set_sum(int tensor, int gradient) {
    sums_[tensor] = gradient;
    if (makes(tensor)) return;
    std::erase_if(run_.found, [&](GradientOf term) { return term.tensor == tensor; });
    run_.found.push_back({tensor, gradient});
  }

  std::optional<int64_t> place_gates(Activation activation, int tensor) {
    if (activation.is_identity()) return std::nullopt;
    const int64_t words =
        chain::gate_words(plan_.shape.batch, program_.channels[tensor], plan_.length_of({tensor}));
    return std::exchange(gate_words_, gate_words_ + words);
  }

  void add_residual_term(int tensor, View dy) {
    const std::optional<View> earlier = take_sum(tensor);
    if (!earlier) return set_sum(tensor, dy.tensor);
    const graph::Step add{.settings = {.kind = pass::Step::Kind::add}, .operand = earlier};
    backward_.operations.push_back({.x = dy, .result = new_gradient(tensor), .pass = {{add}}});
    set_sum(tensor, backward_.operations.back().result);
  }

  /// dx = pre'(transposed(mid'(dy))) + what dx has so far
  void transpose(const Operation& operation) {
    const View dy = take_sum(operation.result).value_or(View{});
    if (plan_.trains(operation)) run_.trained.push_back({operation.result, dy.tensor});
    if (operation.addend && is_differentiated_[operation.addend->tensor]) {
      add_residual_term(operation.addend->tensor, dy);
    }
    const View x = operation.x;
    if (!is_differentiated_[x.tensor]) return;
    const int number = operation.layer.value_or(0);
    const Layer& layer = program_.layers[number];
    backward_.layers[number] = {.in_channels = layer.out_channels,
                                .out_channels = layer.in_channels,
                                .kernel_size = layer.kernel_size,
                                .dilation = layer.dilation,
                                .pad_left = graph::span_of(layer) - layer.pad_left + x.left,
                                .pad_right = graph::span_of(layer) - layer.pad_right + x.right,
                                .pre = layer.mid,
                                .mid = layer.pre};
    const auto [pre, mid] = forward_.gates[number] = {place_gates(layer.pre, x.tensor),
                                                      place_gates(layer.mid, operation.result)};
    backward_.gates[number] = {mid, pre};
    backward_.operations.push_back({number, dy, take_sum(x.tensor), new_gradient(x.tensor)});
    set_sum(x.tensor, backward_.operations.back().result);
  }

  /// A tensor that is an input, or an output several times, lives in its first place.
  std::shared_ptr<const graph::Plan> plan_part(Program program, Ranges ranges,
                                               const Context& context,
                                               const NetworkKernels& kernels) const {
    program.last_readers = graph::find_last_readers(program);
    program.chain_options = graph::list_chain_options(program);
    auto part = std::make_shared<graph::Plan>(std::make_shared<Program>(std::move(program)),
                                              plan_.shape, std::move(ranges), context, kernels);
    const auto house = [&](int tensor, Home home, std::size_t place) {
      if (part->storage[tensor].home != Home::nowhere) return;
      part->storage[tensor] = {home, place, part->ranges.needed(tensor).first};
    };
    for (std::size_t i = 0; i < part->program->inputs.size(); ++i) {
      house(part->program->inputs[i], Home::input, i);
    }
    for (std::size_t i = 0; i < part->program->outputs.size(); ++i) {
      house(part->program->outputs[i].tensor, Home::output, i);
    }
    part->lay_out(context);
    return part;
  }

  [[nodiscard]] float cycles_alone(chain::Machine machine) const {
    const graph::CostModel model(program_, plan_.ranges, plan_.shape, machine);
    float cycles = 0;
    for (const Operation& operation : operations_) {
      const Layer& layer = program_.layer_of(operation);
      const float share = plain_share + (layer.pre.is_identity() ? 0 : pre_share) +
                          (layer.mid.is_identity() ? 0 : mid_share);
      cycles += model.alone(operation) * (is_differentiated_[operation.x.tensor] ? share : 1);
    }
    return cycles;
  }

  Plan& plan_;
  const Program& program_;
  const std::vector<bool>& is_differentiated_;
  ChainedRun run_;
  std::span<const Operation> operations_;
  Program forward_;
  Program backward_;
  std::vector<int64_t> lengths_;  // Of the backward program's tensors.
  std::map<int, int> sums_;       // Each tensor's gradient so far.
  int64_t gate_words_ = 0;
};

/// A run of trained layers also ends where a new branch starts.
int end_of_run(const Plan& plan, const std::vector<bool>& is_differentiated, int first) {
  const std::vector<Operation>& operations = plan.program->operations;
  int trained = 0;
  for (int end = first; end < std::ssize(operations); ++end) {
    const Operation& next = operations[end];
    if (!can_chain(plan, next) || !is_differentiated[next.result]) return end;
    if (!plan.trains(next)) continue;
    const bool branches = trained > 0 && next.x.tensor != operations[end - 1].result;
    if (branches || ++trained > most_trained_layers) return end;
  }
  return static_cast<int>(operations.size());
}

}  // namespace

std::vector<ChainedRun> plan_chained_runs(Plan& plan, const std::vector<bool>& is_differentiated,
                                          const Context& context, const NetworkKernels& kernels) {
  std::vector<ChainedRun> runs;
  if (kernels.chains(context) == nullptr || !graph::may_round(plan.shape) || plan.rescales()) {
    return runs;
  }
  for (int first = 0; first < std::ssize(plan.program->operations);) {
    const int count = std::max(end_of_run(plan, is_differentiated, first) - first, 1);
    if (count > 1) {
      RunPlanner planner(plan, is_differentiated, first, count);
      auto run = planner.finish(context, kernels);
      if (run) runs.push_back(std::move(*run));
    }
    first += count;
  }
  return runs;
}

}  // namespace atrous::training
