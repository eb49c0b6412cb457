// The gradients of activations, sums, products, norms and softmax.
#include <utility>

#include "training/backward.hpp"
#include "training/dropout.hpp"

namespace atrous::training {
namespace {

/// A job sums groups of this many channels, and the next one those sums. A GPU's warp waits for
/// each channel in turn, so it needs many small groups.
constexpr int64_t group_size_on(Device device) { return device == Device::cpu ? 32 : 8; }

/// ColumnSums' products and totals over all channels, as f32 rows that every channel reads.
struct Columns {
  Buffer buffer;
  Signal products;
  Signal totals;
};

/// Fills in the job's extent and results. The two results lie as one tensor of twice the batch.
Columns sum_columns(Run& run, const Extent& extent, ColumnSums job) {
  const auto second_half = [&](MutableSignal signal) {
    signal.data = static_cast<float*>(signal.data) + extent.batch * signal.batch_stride;
    return signal;
  };
  const int64_t group_size = group_size_on(run.context.device);
  int64_t groups = ceil_div(extent.channels, group_size);
  Buffer sums = run.take({2 * extent.batch, groups, extent.length});
  job.extent = {extent.batch, groups, extent.length};
  job.channels = extent.channels;
  job.group_size = group_size;
  job.type = extent.type;
  job.products = sums.signal;
  job.totals = second_half(sums.signal);
  run.launch(job);
  for (; groups > 1; groups = ceil_div(groups, group_size)) {
    const Extent both{2 * extent.batch, ceil_div(groups, group_size), extent.length};
    Buffer all = run.take(both);
    run.launch(ColumnSums{.extent = both,
                          .channels = groups,
                          .group_size = group_size,
                          .dy = sums.signal,
                          .totals = all.signal});
    sums = std::move(all);
  }
  sums.signal.channel_stride = 0;
  return {sums, sums.signal, second_half(sums.signal)};
}

/// Adds the gradient of an operand whose one channel or position is repeated: the sum of dy * x, or
/// of dy if x is absent.
void differentiate_repeated(Backward& backward, const Operation& operation, Buffer dy, Signal x) {
  Run& run = backward.run;
  const graph::Step& step = step_of(operation);
  const View operand = step.operand.value_or(View{});
  Extent extent = run.plan.extent_of(operation);
  if (step.settings.is_stretched) {
    dy = backward.sum_rows(extent, dy.signal, std::exchange(x, {}));
    extent.length = 1;
  }
  if (operand.channels < extent.channels) {
    const Columns columns = sum_columns(run, extent, {.dy = dy.signal, .x = x});
    extent.channels = 1;
    dy = run.take(extent);
    // A sum of one channel only changes the type.
    run.launch(ColumnSums{.extent = extent,
                          .channels = 1,
                          .group_size = 1,
                          .dy = x.data != nullptr ? columns.products : columns.totals,
                          .totals = dy.signal});
  }
  backward.gradients.add(backward.read_by(operation, operand), std::move(dy));
}

void add_product(Backward& backward, const Region& region, Signal dy, const pass::Step& factor) {
  const Extent extent = backward.gradients.extent_of(region);
  backward.gradients.accumulate(region, [&](Signal addend, MutableSignal dx) {
    pass::Map map{.values = backward.run.values(dy, extent.channels, extent.length),
                  .spread = {.length = extent.length},
                  .result = dx};
    map.values.steps = {1, {factor}};
    append_sum(map.values.steps, addend);
    backward.run.launch(map);
  });
}

/// A norm's statistics as the jobs read them, with the memory that holds any.
std::pair<SavedNorm, Block> recall_norm(Run& run, const Operation& operation) {
  const graph::Step& step = step_of(operation);
  if (has_channel_table(step.settings.statistics)) {
    return {{.table = run.note<ChannelNorm>(run.plan.notes[operation.result].table)}, nullptr};
  }
  SavedNorm norm{.gamma = run.args.network.weights[step.weights.value_or(0)].gamma};
  const auto* const moments =
      run.note<pass::Moments>(run.plan.notes[step.moments.value_or(View{}).tensor].table);
  if (step.settings.statistics == Statistics::group) {
    norm.group_moments = moments;
    norm.groups = step.settings.groups;
    norm.group_size = operation.x.channels / norm.groups;
    return {norm, nullptr};
  }
  const int64_t length = run.plan.length_of(operation.x);
  const int64_t count = run.plan.shape.batch * length;
  const Block block = run.take_bytes(2 * count * sizeof(float));
  auto* const means = static_cast<float*>(block.get());
  run.launch(SplitMoments{count, moments, means, means + count});
  norm.position_mean = {means, length, 0};
  norm.position_inv_std = {means + count, length, 0};
  return {norm, block};
}

Nonlinearity function_of(const Run& run, const graph::Step& step) {
  const LayerWeights own = step.weights ? run.args.network.weights[*step.weights] : LayerWeights{};
  return {step.settings.activation, own.weight, own.beta, step.settings.shares_weights};
}

void add_column_gradient(Backward& backward, const Region& region, ColumnGradient job) {
  const Columns columns =
      sum_columns(backward.run, job.extent, {.dy = job.dy, .x = job.kept, .norm = job.norm});
  job.products = columns.products;
  job.totals = columns.totals;
  backward.accumulate(region, job);
}

}  // namespace

Buffer through_signs(Run& run, const Extent& extent, Buffer dy, Activation activation,
                     std::optional<std::size_t> signs) {
  if (!signs) return dy;
  Buffer dx = dy.block.use_count() == 1 ? dy : run.take(extent);
  run.launch(RectifierGradient{.extent = extent,
                               .dy = dy.signal,
                               .slope = activation.slope,
                               .signs = run.note<std::uint8_t>(signs),
                               .dx = dx.signal});
  return dx;
}

void differentiate_dropout(Backward& backward, const Operation& operation) {
  Run& run = backward.run;
  const DropoutSteps steps(operation);
  const Notes& notes = run.plan.notes[operation.result];
  const Extent extent = run.plan.extent_of(operation);
  const Buffer dy = backward.take_dy(operation);
  const bool wants_addend = steps.addend && backward.wants(*steps.addend);
  const bool changes_dy = wants_addend && notes.post_signs;
  const Buffer before_post = changes_dy && dy.block.use_count() != 1 ? run.take(extent) : dy;
  RectifierGradient job{.extent = extent,
                        .dy = dy.signal,
                        .post_slope = steps.post.slope,
                        .post_signs = run.note<std::uint8_t>(notes.post_signs),
                        .before_post = changes_dy ? before_post.signal : MutableSignal{}};
  if (backward.wants(operation.x)) {
    job.slope = steps.mid.slope;
    job.signs = run.note<std::uint8_t>(notes.mid_signs);
    job.gain = steps.gain;
    job.kept_signs = run.note<std::uint8_t>(notes.kept);
    backward.accumulate(backward.read_by(operation, operation.x), job);
  } else if (changes_dy) {
    run.launch(job);
  }
  if (wants_addend) backward.gradients.add(backward.read_by(operation, *steps.addend), before_post);
}

void differentiate_rectifier(Backward& backward, const Operation& operation) {
  const Run& run = backward.run;
  const Buffer dy = backward.take_dy(operation);
  backward.accumulate(
      backward.read_by(operation, operation.x),
      RectifierGradient{run.plan.extent_of(operation), dy.signal,
                        step_of(operation).settings.activation.slope,
                        run.note<std::uint8_t>(run.plan.notes[operation.result].mid_signs)});
}

void differentiate_activation(Backward& backward, const Operation& operation) {
  Run& run = backward.run;
  const graph::Step& step = step_of(operation);
  const LayerGradients targets = backward.targets_of(operation);
  const Buffer dy = backward.take_dy(operation);
  const Extent extent = run.plan.extent_of(operation);
  const Block parts = has_any(targets) ? run.take_bytes(extent.segments() * sizeof(Sums)) : nullptr;
  const ActivationGradient job{.extent = extent,
                               .function = function_of(run, step),
                               .kept = reads_own_result(operation)
                                           ? Signal(run.result_of(operation))
                                           : run.operand_of(operation, operation.x),
                               .dy = dy.signal,
                               .parts = {static_cast<Sums*>(parts.get())}};
  if (backward.wants(operation.x)) {
    backward.accumulate(backward.read_by(operation, operation.x), job);
  } else {
    run.launch(job);
  }
  backward.sum_parts(extent, parts, step.settings.shares_weights ? 1 : extent.channels,
                     targets.weight, targets.beta);
}

void rescale_activation(Backward& backward, const Operation& operation) {
  const Run& run = backward.run;
  const Buffer dy = backward.take_dy(operation);
  backward.accumulate(backward.read_by(operation, operation.x),
                      Rescale{.extent = run.plan.extent_of(operation),
                              .references = run.plan.goals.references,
                              .function = function_of(run, step_of(operation)),
                              .x = run.operand_of(operation, operation.x),
                              .dy = dy.signal});
}

void differentiate_scale(Backward& backward, const Operation& operation) {
  Buffer dy = backward.take_dy(operation);
  if (const float factor = step_of(operation).settings.factor; factor != 1) {
    const Extent extent = backward.run.plan.extent_of(operation);
    Buffer dx = dy.block.use_count() == 1 ? dy : backward.run.take(extent);
    backward.run.launch(SumTerms{
        extent, 1, {{dy.signal, {0, extent.channels}, {0, extent.length}}}, factor, dx.signal});
    dy = std::move(dx);
  }
  backward.gradients.add(backward.read_by(operation, operation.x), std::move(dy));
}

void differentiate_sum(Backward& backward, const Operation& operation) {
  const Buffer dy = backward.take_dy(operation);
  if (backward.wants(operation.x)) {
    backward.gradients.add(backward.read_by(operation, operation.x), dy);
  }
  if (backward.wants(step_of(operation).operand.value_or(View{}))) {
    differentiate_repeated(backward, operation, dy, {});
  }
}

void differentiate_product(Backward& backward, const Operation& operation) {
  const Run& run = backward.run;
  const graph::Step& step = step_of(operation);
  const View operand = step.operand.value_or(View{});
  const Buffer dy = backward.take_dy(operation);
  if (backward.wants(operation.x)) {
    add_product(backward, backward.read_by(operation, operation.x), dy.signal,
                run.combination(operation));
  }
  if (!backward.wants(operand)) return;
  const Signal x = run.operand_of(operation, operation.x);
  if (step.settings.is_stretched || operand.channels < operation.x.channels) {
    return differentiate_repeated(backward, operation, dy, x);
  }
  add_product(backward, backward.read_by(operation, operand), dy.signal,
              {.kind = pass::Step::Kind::multiply, .operand = x});
}

void differentiate_norm(Backward& backward, const Operation& operation) {
  Run& run = backward.run;
  const Statistics statistics = step_of(operation).settings.statistics;
  const LayerGradients targets = backward.targets_of(operation);
  // Through the statistics, every position of x has a gradient.
  const Range positions = measures(statistics) ? Range{0, run.plan.length_of(operation.x)}
                                               : run.plan.ranges.needed(operation.result);
  const Region region = region_of(operation.x, positions);
  const Extent extent = backward.gradients.extent_of(region);
  const Buffer dy = backward.gradients.take({operation.result, {0, extent.channels}, positions});
  const auto [norm, memory] = recall_norm(run, operation);
  const bool wants_dx = backward.wants(operation.x);
  const bool corrects = wants_dx && measures(statistics) && statistics != Statistics::position;
  const auto x = [&] { return Signal(run.signal(operation.x, positions.first)); };

  Block parts;
  if (has_any(targets) || corrects) {
    parts = backward.launch_with_parts(RowSums{
        .extent = extent, .dy = dy.signal, .x = x(), .x_length = extent.length, .norm = norm});
    backward.sum_parts(extent, parts, extent.channels, targets.gamma, targets.beta);
  }
  if (!wants_dx) return;
  if (statistics == Statistics::position) {
    return add_column_gradient(backward, region,
                               {extent, ColumnGradient::Kind::norm, dy.signal, x(), norm});
  }
  NormGradient job{.extent = extent, .dy = dy.signal, .norm = norm};
  const int64_t items = norm.table != nullptr ? extent.channels : extent.batch * norm.groups;
  const Block corrections = corrects ? run.take_bytes(items * sizeof(Sums)) : nullptr;
  if (corrects) {
    auto* const found = static_cast<Sums*>(corrections.get());
    run.launch(SumCorrections{items, extent.segments() / items, extent,
                              static_cast<const Sums*>(parts.get()), norm, found});
    job.x = x();
    job.corrections = found;
  }
  backward.accumulate(region, job);
}

void differentiate_softmax(Backward& backward, const Operation& operation) {
  const Run& run = backward.run;
  const bool is_log = end_of<graph::Pass::Softmax>(operation).is_log;
  const Buffer dy = backward.take_dy(operation);
  add_column_gradient(backward, backward.read_by(operation, operation.x),
                      {run.plan.extent_of(operation),
                       is_log ? ColumnGradient::Kind::log_softmax : ColumnGradient::Kind::softmax,
                       dy.signal, run.result_of(operation)});
}

}  // namespace atrous::training
