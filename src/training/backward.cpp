#include "training/backward.hpp"

#include <functional>
#include <numeric>

#include "training/narrow.hpp"
#include "training/parameters.hpp"

namespace atrous::training {
namespace {

void differentiate(Backward& backward, const Operation& operation) {
  const Kind kind = kind_of(operation);
  if (backward.run.plan.rescales() && (kind == Kind::rectify || kind == Kind::activate)) {
    return rescale_activation(backward, operation);
  }
  if (backward.run.plan.notes[operation.result].is_narrow) {
    return differentiate_narrow_layer(backward, operation);
  }
  switch (kind) {
    case Kind::layer:
      return differentiate_layer(backward, operation);
    case Kind::filter:
      return differentiate_filter(backward, operation);
    case Kind::pad:
      return differentiate_pad(backward, operation);
    case Kind::spread:
      return differentiate_spread(backward, operation);
    case Kind::merge:
      return differentiate_merge(backward, operation);
    case Kind::softmax:
      return differentiate_softmax(backward, operation);
    case Kind::drop:
      return differentiate_dropout(backward, operation);
    case Kind::rectify:
      return differentiate_rectifier(backward, operation);
    case Kind::activate:
      return differentiate_activation(backward, operation);
    case Kind::scale:
      return differentiate_scale(backward, operation);
    case Kind::normalize:
      return differentiate_norm(backward, operation);
    case Kind::add:
      return differentiate_sum(backward, operation);
    case Kind::multiply:
      return differentiate_product(backward, operation);
    case Kind::measure:  // Its norm's gradient covers it.
      return;
  }
}

/// For each operation, the tensors that the backward pass meets there for the last time.
std::vector<std::vector<int>> find_last_uses(const Plan& plan) {
  const Program& program = *plan.program;
  std::vector<std::vector<int>> tensors(program.operations.size());
  std::vector<bool> is_met(program.channels.size());
  // A narrow layer reads its own result, to finish a later norm's gradient.
  std::vector<bool> is_owed(is_met.size());
  for (const Operation& operation : program.operations) {
    if (follows_narrow_layer(plan, operation)) is_owed[operation.x.tensor] = true;
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Operation& operation = program.operations[i];
    const auto meet = [&](View view) {
      if (!is_met[view.tensor]) tensors[i].push_back(view.tensor);
      is_met[view.tensor] = true;
    };
    if (kind_of(operation) != Kind::measure) operation.for_each_operand(meet);
    if (reads_own_result(operation) || is_owed[operation.result]) meet({operation.result});
  }
  return tensors;
}

void write_zeros(Run& run, const std::vector<graph::Parameter>& parameters,
                 const LayerGradients& targets) {
  for (const graph::Parameter& parameter : parameters) {
    const auto member = gradient_member(parameter.member);
    if (member == nullptr || !is_present(targets.*member)) continue;
    const MutableArray target = targets.*member;
    const int64_t count =
        std::reduce(parameter.shape.begin(), parameter.shape.end(), int64_t{1}, std::multiplies());
    run.launch(SumTerms{.extent = {1, 1, count, target.type}, .result = {target.data}});
  }
}

}  // namespace

Backward::Backward(Run& own_run, const GradientArgs& own_args)
    : run(own_run),
      args(own_args),
      gradients(run),
      unwritten(args.weights.begin(), args.weights.end()) {
  std::vector<bool> inputs;
  for (const MutableSignal& input : args.inputs) inputs.push_back(input.data != nullptr);
  is_differentiated = find_differentiated(run.program, inputs, [&](const Operation& operation) {
    return has_any(targets_of(operation));
  });
}

LayerGradients Backward::targets_of(const Operation& operation) const {
  // A layer's set also holds its norm's weights, which may belong to an operation of their own.
  LayerGradients targets;
  if (const auto set = norm_weights_of(run.program, operation)) {
    targets.gamma = args.weights[*set].gamma;
    targets.beta = args.weights[*set].beta;
  }
  if (const auto set = weights_of(run.program, operation)) {
    targets.weight = args.weights[*set].weight;
    targets.bias = args.weights[*set].bias;
  }
  return targets;
}

void Backward::mark_written(const Operation& operation) {
  if (const auto set = norm_weights_of(run.program, operation)) {
    unwritten[*set].gamma = unwritten[*set].beta = {};
  }
  if (const auto set = weights_of(run.program, operation)) {
    unwritten[*set].weight = unwritten[*set].bias = {};
  }
}

Region Backward::read_by(const Operation& operation, View view) const {
  if (run.plan.length_of(view) == 1) return all_of(view);
  return region_of(view, run.plan.ranges.needed(operation.result));
}

Buffer Backward::take_dy(const Operation& operation) {
  return gradients.take(
      region_of(run.program.whole(operation.result), run.plan.ranges.needed(operation.result)));
}

void Backward::sum_parts(const Extent& extent, const Block& parts, int64_t items,
                         MutableArray first, MutableArray second) {
  if (!is_present(first) && !is_present(second)) return;
  run.launch(SumParts{items, extent.segments() / items, static_cast<const Sums*>(parts.get()),
                      first, second, extent.taps});
}

Buffer Backward::sum_rows(const Extent& extent, Signal dy, Signal x) {
  Buffer sums = run.take(run.plan.extent(extent.channels, 1));
  const Block parts = launch_with_parts(RowSums{
      .extent = extent, .dy = dy, .x = x, .x_length = extent.length, .parts = {nullptr, true}});
  const MutableArray target{sums.signal.data, extent.type};
  const bool multiplies = x.data != nullptr;
  sum_parts(extent, parts, extent.batch * extent.channels, multiplies ? target : MutableArray{},
            multiplies ? MutableArray{} : target);
  return sums;
}

void run_backward(Run& run, const GradientArgs& gradients) {
  const Program& program = run.program;
  Backward backward(run, gradients);
  run.pack_weights();
  for (std::size_t i = 0; i < program.outputs.size(); ++i) {
    const auto [data, batch_stride, channel_stride] = gradients.outputs[i];
    if (data == nullptr || !backward.wants(program.outputs[i])) continue;
    backward.gradients.add(backward.all_of(program.outputs[i]),
                           {{const_cast<void*>(data), batch_stride, channel_stride}});
  }
  const auto all_of_input = [&](std::size_t input) {
    return backward.all_of(program.whole(program.inputs[input]));
  };

  const auto last_uses = find_last_uses(run.plan);
  for (int i = static_cast<int>(program.operations.size()); i-- > 0;) {
    const Operation& operation = program.operations[i];
    if (const ChainedRun* const chained = run.plan.chained_run_of(i)) {
      if (i == chained->first + chained->count - 1) differentiate_chained(backward, *chained);
    } else if (backward.gradients.has_any(operation.result)) {
      for (const int tensor : last_uses[i]) {
        const Storage& storage = run.plan.storage[tensor];
        if (storage.home != Storage::Home::input) continue;
        backward.gradients.offer(all_of_input(storage.index), gradients.inputs[storage.index]);
      }
      operation.for_each_operand([&](View view) { remake(run, view); });
      differentiate(backward, operation);
      backward.mark_written(operation);
    }
    run.release(operation.result);
    if (!gradients.uses_up_saved) continue;
    for (const int tensor : last_uses[i]) run.recycle(tensor);
  }

  for (std::size_t i = 0; i < program.inputs.size(); ++i) {
    if (gradients.inputs[i].data == nullptr) continue;
    backward.gradients.take(all_of_input(i), gradients.inputs[i]);
  }
  for (std::size_t i = 0; i < program.parameters.size(); ++i) {
    write_zeros(run, program.parameters[i], backward.unwritten[i]);
  }
}

}  // namespace atrous::training
