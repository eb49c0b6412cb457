#include "training/plan.hpp"

#include <algorithm>
#include <utility>

#include "graph/arena.hpp"
#include "graph/refuse.hpp"
#include "training/dropout.hpp"

namespace atrous::training {
namespace {

using graph::Pass;
using graph::refuse;
using Home = Storage::Home;

/// Far more than any memory, and far from overflow.
constexpr double max_elements = 0x1p52;

/// A residual's gradient is the layer kernel's addend only if it covers the same positions as dx.
/// Otherwise it takes a pass, which a small saving of positions does not make up for.
constexpr double whole_share = 0.75;

bool measures_batch(const Program& program, const Operation& operation) {
  if (operation.layer) return program.layer_of(operation).norm == Norm::batch;
  const auto* const measure = operation.ending<Pass::Measure>();
  return measure != nullptr && measure->norm.statistics == Statistics::batch;
}

void check(const Plan& plan) {
  const Program& program = *plan.program;
  if (plan.goals.inputs.size() != program.inputs.size() ||
      plan.goals.weights.size() != program.parameters.size()) {
    refuse("the goals must name ", program.inputs.size(), " inputs and ", program.parameters.size(),
           " sets of weights");
  }
  for (std::size_t i = 0; i < plan.goals.masks.size(); ++i) {
    if (plan.goals.masks[i] && plan.goals.inputs[i]) refuse("a mask has no gradient");
  }
  const int64_t batch = plan.shape.batch;
  if (batch < 1) refuse("training needs a batch of at least 1, but it is ", batch);
  double elements = 0;
  for (const Operation& operation : program.operations) {
    const Extent extent = plan.extent_of(operation);
    elements += static_cast<double>(extent.channels) * static_cast<double>(row_stride(extent));
    if (measures_batch(program, operation) && batch == 1 && plan.length_of(operation.x) == 1) {
      refuse("batch statistics need more than 1 value per channel");
    }
  }
  if (elements * static_cast<double>(batch) > max_elements) {
    refuse("the network's tensors are too large");
  }
}

void check_rescaling(const Plan& plan) {
  const int64_t references = plan.goals.references;
  if (references < 0 || references >= plan.shape.batch ||
      plan.shape.batch % (references + 1) != 0) {
    refuse("a batch of ", plan.shape.batch, " can't hold ", references, " references a sample");
  }
  if (!plan.rescales()) return;
  if (std::ranges::any_of(plan.goals.weights, std::identity())) {
    refuse("weights have no multipliers");
  }
  for (const Operation& operation : plan.program->operations) {
    const Kind kind = kind_of(operation);
    if (kind == Kind::measure || kind == Kind::softmax || kind == Kind::multiply ||
        kind == Kind::drop ||
        (kind == Kind::layer && plan.program->layer_of(operation).norm == Norm::batch)) {
      refuse("the rescale rule covers no softmax, product, or norm that measures its input");
    }
  }
}

/// Decides what the backward pass will need.
class Keeper {
 public:
  Keeper(Plan& plan, const std::vector<bool>& is_differentiated)
      : plan_(plan), program_(*plan.program), is_differentiated_(is_differentiated) {}

  /// Whether a run is chained depends on the shape. Which outputs are kept must not.
  void keep_for_chained(const Operation& operation) {
    const bool is_output = plan_.storage[operation.x.tensor].home == Home::output;
    if (plan_.trains(operation) || (is_output && is_differentiated_[operation.x.tensor])) {
      keep(operation.x);
    }
  }

  void keep_for(const Operation& operation) {
    if (operation.layer) return keep_for_layer(operation);
    Notes& notes = plan_.notes[operation.result];
    const Kind kind = kind_of(operation);
    if (const std::size_t bytes = table_bytes(operation); bytes > 0)
      notes.table = plan_.take_note(bytes);
    if (!is_differentiated_[operation.result]) return;

    if (plan_.rescales()) {
      if (kind == Kind::rectify || kind == Kind::activate) keep(operation.x);
      return;
    }
    if (kind == Kind::drop) keep_for_dropout(operation);
    if (kind == Kind::rectify) notes.mid_signs = note_signs(operation);
    if (kind == Kind::filter && plan_.trains(operation)) keep(operation.x);
    if (kind == Kind::activate || kind == Kind::softmax) {
      keep(reads_own_result(operation) ? View{operation.result} : operation.x);
    }
    if (kind == Kind::normalize &&
        (plan_.trains(operation) || measures(step_of(operation).settings.statistics))) {
      keep(operation.x);
    }
    if (kind == Kind::multiply) {
      const View operand = step_of(operation).operand.value_or(View{});
      if (is_differentiated_[operand.tensor]) keep(operation.x);
      if (is_differentiated_[operation.x.tensor]) keep(operand);
    }
  }

 private:
  void keep(View view) { plan_.storage[view.tensor].is_kept = true; }

  std::size_t note_signs(const Operation& operation) {
    return plan_.take_note(plan_.extent_of(operation).sign_bytes());
  }

  void keep_for_dropout(const Operation& operation) {
    const DropoutSteps steps(operation);
    Notes& notes = plan_.notes[operation.result];
    if (!steps.post.is_identity()) notes.post_signs = note_signs(operation);
    if (!is_differentiated_[operation.x.tensor]) return;
    notes.kept = note_signs(operation);
    if (!steps.mid.is_identity()) notes.mid_signs = note_signs(operation);
  }

  void keep_for_layer(const Operation& operation) {
    const Layer& layer = program_.layer_of(operation);
    Notes& notes = plan_.notes[operation.result];
    notes.is_narrow = plan_.narrow_kernels != nullptr &&
                      !program_.sources[operation.layer.value_or(0)].derivation &&
                      narrow::takes(plan_.problem_of(operation));
    if (notes.is_narrow) {
      notes.table = plan_.take_note(sizeof(narrow::Saved));
      if (is_differentiated_[operation.result]) keep(operation.x);
      return;
    }
    if (!layer.post.is_identity() && is_differentiated_[operation.result]) {
      notes.post_signs = note_signs(operation);
    }
    if (!plan_.trains(operation) && !is_differentiated_[operation.x.tensor]) return;
    keep(operation.x);
    if (!layer.mid.is_identity() && plan_.rescales()) {
      notes.mid_input = plan_.take_note(bytes_of(plan_.extent_of(operation)));
    } else if (!layer.mid.is_identity()) {
      notes.mid_signs = note_signs(operation);
    }
    if (layer.norm != Norm::none)
      notes.table = plan_.take_note(layer.in_channels * sizeof(ChannelNorm));
  }

  [[nodiscard]] std::size_t table_bytes(const Operation& operation) const {
    const int64_t channels = operation.x.channels;
    if (const auto* const filter = operation.ending<Pass::Filter>()) {
      const bool is_needed = is_differentiated_[operation.x.tensor];
      return is_needed ? channels * filter->layer.kernel_size * sizeof(float) : 0;
    }
    if (const auto* const measure = operation.ending<Pass::Measure>()) {
      if (has_channel_table(measure->norm.statistics)) return 0;
      const bool is_group = measure->norm.statistics == Statistics::group;
      const int64_t count = is_group ? measure->norm.groups : plan_.length_of(operation.x);
      return plan_.shape.batch * count * sizeof(pass::Moments);
    }
    const bool has_table = kind_of(operation) == Kind::normalize &&
                           has_channel_table(step_of(operation).settings.statistics);
    return has_table ? channels * sizeof(ChannelNorm) : 0;
  }

  Plan& plan_;
  const Program& program_;
  const std::vector<bool>& is_differentiated_;
};

/// A strided layer's phases are a second copy of its input, which stock PyTorch does without.
void remake_phases(Plan& plan) {
  const Program& program = *plan.program;
  std::vector<int> reads(program.channels.size());
  for (const Operation& operation : program.operations) {
    operation.for_each_operand([&](View view) { ++reads[view.tensor]; });
  }
  for (const Operation& operation : program.operations) {
    Storage& phases = plan.storage[operation.result];
    if (kind_of(operation) != Kind::spread || !phases.is_kept) continue;
    Storage& source = plan.storage[operation.x.tensor];
    const pass::Spread& spread = end_of<Pass::Map>(operation).spread;
    if (source.is_kept || source.home != Home::workspace || reads[operation.x.tensor] > 1 ||
        spread.phases > spread.stride) {
      source.is_kept = true;
      phases = {.remaker = &operation};
    }
  }
}

/// What the backward pass takes from its start, where stock PyTorch takes it as it frees the rest:
/// about one more gradient, and those of all weights.
std::size_t overhead_bytes(const Plan& plan) {
  std::size_t largest = 0;
  std::size_t weights = plan.saved_bytes.front();
  for (const Operation& operation : plan.program->operations) {
    largest = std::max(largest, bytes_of(plan.extent_of(operation)));
    if (!operation.layer) continue;
    const Layer& layer = plan.program->layer_of(operation);
    weights += layer.in_channels * layer.out_channels * layer.kernel_size * sizeof(float);
  }
  return largest + weights;
}

/// Gives up the results of a few steps whose operands are kept anyway, to make up for the overhead.
/// Each costs a trip through memory.
void remake_steps(Plan& plan) {
  const std::size_t overhead = overhead_bytes(plan);
  std::size_t freed = 0;
  for (const Operation& operation : plan.program->operations) {
    Storage& result = plan.storage[operation.result];
    const Kind kind = kind_of(operation);
    const bool is_cheap = kind == Kind::normalize || kind == Kind::pad ||
                          (kind == Kind::activate && !reads_own_result(operation));
    if (freed >= overhead) return;
    if (is_cheap && result.is_kept && result.home == Home::workspace &&
        plan.storage[operation.x.tensor].is_kept) {
      result = {.remaker = &operation};
      freed += bytes_of(plan.extent_of(operation));
    }
  }
}

/// A result goes straight to an output that is all that is needed of it.
void house_inputs_and_outputs(Plan& plan) {
  const Program& program = *plan.program;
  for (std::size_t i = 0; i < program.inputs.size(); ++i) {
    plan.storage[program.inputs[i]] = {.home = Home::input, .index = i};
  }
  for (std::size_t i = 0; i < program.outputs.size(); ++i) {
    const View output = program.outputs[i];
    Storage& storage = plan.storage[output.tensor];
    const bool is_all = program.has_all_channels(output) &&
                        plan.ranges.needed(output.tensor) == plan.ranges.extent(output);
    if (is_all && storage.home == Home::workspace) storage = {.home = Home::output, .index = i};
  }
}

/// A narrow layer takes only another's sums, which are few.
void mark_measured(Plan& plan) {
  const Program& program = *plan.program;
  std::vector<bool> is_plain_result(plan.notes.size());
  for (const Operation& operation : program.operations) {
    if (operation.layer) {
      const Layer& layer = program.layer_of(operation);
      is_plain_result[operation.result] = layer.mid.is_identity() && layer.post.is_identity();
    }
    if (measures_batch(program, operation) && !plan.notes[operation.result].is_narrow &&
        program.is_whole(operation.x)) {
      plan.notes[operation.x.tensor].is_measured = is_plain_result[operation.x.tensor];
    }
  }
}

}  // namespace

Plan::Plan(std::shared_ptr<const Program> shared_program, NetworkShape network_shape,
           TrainingGoals training_goals, const Context& context, const NetworkKernels& kernels)
    : program(std::move(shared_program)),
      shape(std::move(network_shape)),
      goals(std::move(training_goals)),
      backend(selected_backend(context)),
      narrow_kernels(narrow::find_kernels(backend, context)),
      ranges(*program, shape.lengths, whole_share),
      storage(program->channels.size()),
      notes(storage.size()) {
  check(*this);
  if (context.device == Device::cpu && kernels.chains(context) == nullptr) {
    source_reading = choose_source_reading(*program, ranges, shape.batch, goals.copies_weights);
  }
  saved_bytes = {graph::derived_bytes(*program, shape.type, source_reading)};
  check_rescaling(*this);
  house_inputs_and_outputs(*this);
  const std::vector<bool> is_differentiated = find_differentiated(
      *program, goals.inputs, [&](const Operation& operation) { return trains(operation); });
  chained_runs = plan_chained_runs(*this, is_differentiated, context, kernels);
  Keeper keeper(*this, is_differentiated);
  for (int i = 0; i < std::ssize(program->operations); ++i) {
    const Operation& operation = program->operations[i];
    chained_run_of(i) != nullptr ? keeper.keep_for_chained(operation) : keeper.keep_for(operation);
  }
  mark_measured(*this);
  remake_phases(*this);
  if (!rescales()) remake_steps(*this);
  for (const Operation& operation : program->operations) {
    Storage& result = storage[operation.result];
    // Whether a cropped output is all that is computed depends on the shape. What is kept must not.
    const bool is_output =
        result.home == Home::output && program->is_whole(program->outputs[result.index]);
    if (!result.is_kept || is_output) continue;
    result.home = Home::saved;
    result.index = saved_bytes.size();
    saved_bytes.push_back(bytes_of(extent_of(operation)));
  }
}

bool Plan::trains(const Operation& operation) const {
  const auto is_goal = [&](std::optional<int> set) { return set && goals.weights[*set]; };
  return is_goal(weights_of(*program, operation)) || is_goal(norm_weights_of(*program, operation));
}

std::size_t Plan::take_note(std::size_t bytes) {
  std::size_t& size = saved_bytes.front();
  return std::exchange(size, size + round_up(bytes, graph::Arena::alignment));
}

const ChainedRun* Plan::chained_run_of(int operation) const {
  const auto run = std::ranges::find_if(chained_runs, [&](const ChainedRun& candidate) {
    return operation >= candidate.first && operation < candidate.first + candidate.count;
  });
  return run == chained_runs.end() ? nullptr : &*run;
}

Range Plan::read_by_layer(const Operation& operation) const {
  const Range window = window_of(program->layer_of(operation), ranges.needed(operation.result));
  return intersection(window, {0, length_of(operation.x)});
}

Problem Plan::problem_of(const Operation& operation) const {
  const Layer& layer = program->layer_of(operation);
  const Range window = graph::window_of(layer, ranges.needed(operation.result));
  const Range read = read_by_layer(operation);
  Problem problem = graph::problem_of(layer, read.size());
  problem.batch = shape.batch;
  problem.type = shape.type;
  problem.allow_tf32 = shape.allow_tf32;
  problem.pad_left = read.first - window.first;
  problem.pad_right = window.end - read.end;
  return problem;
}

int64_t row_stride(const Extent& extent) {
  constexpr int64_t chunk_bytes = 16;
  return extent.length == 1 ? 1 : round_up(extent.length, chunk_bytes / size_of(extent.type));
}

std::size_t bytes_of(const Extent& extent) {
  return extent.batch * extent.channels * row_stride(extent) * size_of(extent.type);
}

MutableSignal laid_out(void* data, const Extent& extent) {
  return MutableSignal::dense(data, extent.channels, row_stride(extent));
}

}  // namespace atrous::training
