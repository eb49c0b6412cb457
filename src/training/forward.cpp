// Runs a program's operations one by one, and saves what the plan says.
#include "training/dropout.hpp"
#include "training/narrow.hpp"
#include "training/run.hpp"
#include "training/signs.hpp"

namespace atrous::training {
namespace {

using graph::Pass;

NormUpdate update_of(const Run& run, int weights) {
  return run.args.updates.empty() ? NormUpdate{} : run.args.updates[weights];
}

/// All in one launch. A filter's input gradient is the same filter, reversed.
void derive_weights(Run& run) {
  std::vector<pass::Derivation> derivations = run.weights.derivations;
  for (const Operation& operation : run.program.operations) {
    const auto* const filter = operation.ending<Pass::Filter>();
    const auto& table = run.plan.notes[operation.result].table;
    if (filter == nullptr || !table) continue;
    pass::Derivation reversal = graph::derivation_of({.in_channels = 1,
                                                      .out_channels = operation.x.channels,
                                                      .kernel_size = filter->layer.kernel_size,
                                                      .form = Layer::Form::transposed});
    reversal.source = run.args.network.weights[filter->weights].weight;
    reversal.weight = {run.note<float>(table), DataType::f32};
    derivations.push_back(reversal);
  }
  for (const ChainedRun& chained : run.plan.chained_runs)
    add_derivations(run, chained, derivations);
  if (derivations.empty()) return;
  run.launch(0, [&](const Context& context) { run.passes.derive(derivations, context); });
}

/// Only the layer kernel's part.
void convolve(Run& run, const Operation& operation, const Problem& problem,
              const ForwardArgs& args) {
  const auto kernels =
      graph::kernels_for(run.weights.unmade[operation.layer.value_or(0)], run.context);
  const LinkedKernels* const linked = kernels->linked(problem);
  ForwardLinks links{.x = run.sums_of(operation.x),
                     .packed_weights = run.packed_for(linked, problem, args)};
  if (linked != nullptr && run.plan.notes[operation.result].is_measured) {
    links.y = run.measure(operation.result, problem.out_channels,
                          linked->measured_parts(problem, args, run.context));
  }
  run.launch(kernels->forward_workspace_bytes(problem, run.context), [&](const Context& context) {
    if (linked != nullptr) return linked->forward(problem, args, links, context);
    kernels->forward(problem, args, context);
  });
}

void run_layer(Run& run, const Operation& operation) {
  const int layer = operation.layer.value_or(0);
  Problem problem = run.plan.problem_of(operation);
  const Notes& notes = run.plan.notes[operation.result];
  const auto& [weight, bias, gamma, beta, mean, var] = run.weights.of_layers[layer];
  const NormUpdate update =
      problem.norm == Norm::batch
          ? update_of(run, norm_weights_of(run.program, operation).value_or(0))
          : NormUpdate{{const_cast<void*>(mean.data), mean.type},
                       {const_cast<void*>(var.data), var.type}};
  ForwardArgs args{
      .x = run.signal(operation.x, run.plan.read_by_layer(operation).first),
      .weight = weight,
      .bias = bias,
      .residual = operation.addend ? run.operand_of(operation, *operation.addend) : Signal{},
      .gamma = gamma,
      .beta = beta,
      .running_mean = update.running_mean,
      .running_var = update.running_var,
      .batches_tracked = update.batches_tracked,
      .momentum = update.momentum,
      .y = run.result_of(operation),
      .saved_norm = run.note<ChannelNorm>(notes.table)};
  if (notes.is_narrow) return run_narrow_layer(run, operation, args);
  const LayerSigns signs{run.note<std::uint8_t>(notes.mid_signs),
                         run.note<std::uint8_t>(notes.post_signs),
                         laid_out(run.note<void>(notes.mid_input), output_extent(problem))};
  const std::optional<Rectify> rest = split_off_signs(problem, args, signs);
  convolve(run, operation, problem, args);
  if (rest) run.launch(*rest);
}

/// Works out the table of a norm whose statistics serve whole channels.
void prepare_norm(Run& run, const Operation& operation) {
  const graph::Step& step = step_of(operation);
  const int weights = step.weights.value_or(0);
  const int64_t channels = operation.x.channels;
  PrepareNorm job{.items = channels,
                  .weights = run.args.network.weights[weights],
                  .eps = step.settings.statistics == Statistics::none ? 0 : step.settings.eps,
                  .table = run.note<ChannelNorm>(run.plan.notes[operation.result].table)};
  if (step.settings.statistics != Statistics::batch) return run.launch(job);

  const Problem problem{.batch = run.plan.shape.batch,
                        .in_channels = channels,
                        .out_channels = 1,
                        .length = run.plan.length_of(operation.x),
                        .type = run.plan.shape.type};
  const Block block = run.take_bytes(2 * channels * sizeof(double));
  auto* const moments = static_cast<double*>(block.get());
  const LinkedKernels* const linked = run.kernels.linked(problem);
  const MeasuredSums sums = linked == nullptr ? MeasuredSums{} : run.sums_of(operation.x);
  run.launch(run.kernels.forward_workspace_bytes(problem, run.context),
             [&](const Context& context) {
               if (sums.data != nullptr)
                 return linked->batch_moments(problem, sums, moments, context);
               run.kernels.batch_moments(problem, run.signal(operation.x), moments, context);
             });
  const NormUpdate update = update_of(run, weights);
  if (update.batches_tracked != nullptr) run.launch(CountBatch{update.batches_tracked});
  job.moments = moments;
  job.count = problem.batch * problem.length;
  job.running_mean = update.running_mean;
  job.running_var = update.running_var;
  job.momentum = update.momentum.value_or(0);
  job.batches_tracked = update.momentum ? nullptr : update.batches_tracked;
  run.launch(job);
}

void run_step(Run& run, const Operation& operation) {
  const graph::Step& step = step_of(operation);
  const Notes& notes = run.plan.notes[operation.result];
  const Extent extent = run.plan.extent_of(operation);
  const Signal x = run.operand_of(operation, operation.x);
  if (notes.table) {
    return run.launch(Rectify{.extent = extent,
                              .x = x,
                              .norm = run.note<ChannelNorm>(notes.table),
                              .result = run.result_of(operation)});
  }
  if (notes.mid_signs) {
    return run.launch(Rectify{.extent = extent,
                              .x = x,
                              .mid_slope = step.settings.activation.slope,
                              .mid_signs = run.note<std::uint8_t>(notes.mid_signs),
                              .result = run.result_of(operation)});
  }
  pass::Map map{.values = run.values(x, extent.channels, extent.length),
                .spread = {.length = extent.length},
                .result = run.result_of(operation)};
  pass::Step& own = map.values.steps.list[map.values.steps.count++];
  own = step.operand ? run.combination(operation) : step.settings;
  if (step.weights) own.weights = run.args.network.weights[*step.weights];
  if (step.moments)
    own.moments = run.note<pass::Moments>(run.plan.notes[step.moments->tensor].table);
  run.launch(map);
}

void run_dropout(Run& run, const Operation& operation) {
  const DropoutSteps steps(operation);
  const Notes& notes = run.plan.notes[operation.result];
  Rectify job{.extent = run.plan.extent_of(operation),
              .x = run.operand_of(operation, operation.x),
              .mid_slope = steps.mid.slope,
              .mid_signs = run.note<std::uint8_t>(notes.mid_signs),
              .gain = steps.gain,
              .kept_signs = run.note<std::uint8_t>(notes.kept),
              .addend = steps.addend ? run.operand_of(operation, *steps.addend) : Signal{},
              .post_slope = steps.post.slope,
              .post_signs = run.note<std::uint8_t>(notes.post_signs),
              .result = run.result_of(operation)};
  const int64_t first = run.plan.ranges.needed(operation.result).first;
  for (const MaskDraw& draw : run.args.draws) {
    if (run.program.inputs[draw.input] != steps.mask.tensor) continue;
    job.mask = Signal::dense(nullptr, steps.mask.channels, run.plan.length_of(steps.mask));
    return run.launch(DrawingRectify{job, MaskStreams(draw), first});
  }
  job.mask = run.signal(steps.mask);
  job.mask.data = static_cast<const std::byte*>(job.mask.data) + first;
  run.launch(job);
}

pass::Values all_of_x(const Run& run, const Operation& operation) {
  return run.values(run.signal(operation.x), operation.x.channels, run.plan.length_of(operation.x));
}

/// A pad, a spread or a merge.
void run_move(Run& run, const Operation& operation) {
  const auto& end = end_of<Pass::Map>(operation);
  const Extent extent = run.plan.extent_of(operation);
  pass::Map map{all_of_x(run, operation), end.merge, end.spread, run.result_of(operation)};
  if (end.merges()) map.values = run.values(map.values.x, extent.channels, extent.length);
  if (end.rest) map.merge.rest = run.signal(*end.rest);
  map.spread.length = extent.length;
  run.launch(map);
}

void run_filter(Run& run, const Operation& operation) {
  const auto& [layer, weights, conv, after] = end_of<Pass::Filter>(operation);
  const LayerWeights& own = run.args.network.weights[weights];
  run.launch(pass::Filter{all_of_x(run, operation),
                          own.weight,
                          own.bias,
                          layer.kernel_size,
                          layer.dilation,
                          layer.stride,
                          -layer.pad_left,
                          run.plan.extent_of(operation).length,
                          {},
                          run.result_of(operation)});
}

/// A norm with batch statistics measures for itself.
void run_measure(Run& run, const Operation& operation) {
  const Graph::Normalize& norm = end_of<Pass::Measure>(operation).norm;
  if (norm.statistics == Statistics::batch) return;
  const pass::Measure measure{all_of_x(run, operation), norm.statistics, norm.groups,
                              static_cast<float>(norm.eps),
                              run.note<pass::Moments>(run.plan.notes[operation.result].table)};
  run.launch(run.passes.workspace_bytes(measure),
             [&](const Context& context) { run.passes.measure(measure, context); });
}

void run_softmax(Run& run, const Operation& operation) {
  const Extent extent = run.plan.extent_of(operation);
  const pass::Softmax softmax{
      run.values(run.operand_of(operation, operation.x), extent.channels, extent.length),
      end_of<Pass::Softmax>(operation).is_log, run.result_of(operation)};
  run.launch(0, [&](const Context& context) { run.passes.softmax(softmax, context); });
}

void make_result(Run& run, const Operation& operation) {
  run.house(operation);
  switch (kind_of(operation)) {
    case Kind::layer:
      return run_layer(run, operation);
    case Kind::filter:
      return run_filter(run, operation);
    case Kind::softmax:
      return run_softmax(run, operation);
    case Kind::drop:
      return run_dropout(run, operation);
    case Kind::pad:
    case Kind::spread:
    case Kind::merge:
      return run_move(run, operation);
    default:
      return run_step(run, operation);
  }
}

void copy_outputs(Run& run) {
  for (std::size_t i = 0; i < run.program.outputs.size(); ++i) {
    const View view = run.program.outputs[i];
    const Storage& storage = run.plan.storage[view.tensor];
    if (storage.home == Storage::Home::output && storage.index == i) continue;
    const int64_t length = run.plan.length_of(view);
    run.launch(pass::Map{.values = run.values(run.signal(view), view.channels, length),
                         .spread = {.length = length},
                         .result = run.args.network.outputs[i]});
  }
}

}  // namespace

void remake(Run& run, View view) {
  const Operation* const remaker = run.plan.storage[view.tensor].remaker;
  if (remaker == nullptr || run.is_in_workspace(view.tensor)) return;
  remake(run, remaker->x);
  make_result(run, *remaker);
}

void run_forward(Run& run) {
  derive_weights(run);
  run.pack_weights();
  for (int i = 0; i < std::ssize(run.program.operations); ++i) {
    const Operation& operation = run.program.operations[i];
    const Kind kind = kind_of(operation);
    if (kind == Kind::normalize && run.plan.notes[operation.result].table)
      prepare_norm(run, operation);
    if (const ChainedRun* const chained = run.plan.chained_run_of(i)) {
      if (i == chained->first) run_chained(run, *chained);
    } else if (kind == Kind::measure) {
      run_measure(run, operation);
    } else {
      make_result(run, operation);
    }
    operation.for_each_operand([&](View view) {
      if (run.program.last_readers[view.tensor] == i) run.release(view.tensor);
    });
  }
  copy_outputs(run);
}

}  // namespace atrous::training
