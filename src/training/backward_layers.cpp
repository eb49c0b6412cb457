// The gradients of convolutions, and of the passes that lay out their operands.
#include <utility>

#include "training/backward.hpp"

namespace atrous::training {
namespace {

using graph::Pass;

/// Runs the layer kernels, and then takes derived weights' gradients back to their sources.
void run_conv_gradients(Backward& backward, const Operation& operation, const Problem& problem,
                        ConvGradientArgs args) {
  Run& run = backward.run;
  const int layer = operation.layer.value_or(0);
  const auto kernels = graph::kernels_for(run.weights.unmade[layer], run.context);
  const auto launch = [&] {
    args.packed_weights = run.packed_for(kernels->linked(problem), problem, args);
    run.launch(kernels->conv_gradients_workspace_bytes(problem, args, run.context),
               [&](const Context& context) { kernels->conv_gradients(problem, args, context); });
  };
  const graph::LayerSource& source = run.program.sources[layer];
  if (source.is_partial) args.dbias = {};
  pass::Derivation derivation = source.derivation.value_or(pass::Derivation{});
  // Each part of a transposed layer has a share of the bias's gradient.
  const bool adds_to_dbias =
      derivation.is_transposed && !is_present(backward.unwritten[source.weights].bias);
  const bool is_rearranged =
      !run.weights.unmade[layer] && (derivation.is_transposed || derivation.period > 1);
  const bool moves_dweight = is_rearranged && is_present(args.dweight);
  const bool moves_dbias = (is_rearranged || adds_to_dbias) && is_present(args.dbias);
  if (!moves_dweight && !moves_dbias) return launch();

  if (!is_rearranged) derivation.in_channels = derivation.phases = 1;  // The kernel adds them up.
  const int64_t weights =
      moves_dweight ? problem.out_channels * problem.in_channels * problem.kernel_size : 0;
  const Block block = run.take_bytes((weights + problem.out_channels) * sizeof(float));
  auto* const derived = static_cast<float*>(block.get());
  const DerivationGradient job{.items = derivation.in_channels * derivation.out_channels,
                               .derivation = derivation,
                               .derived_dweight = derived,
                               .derived_dbias = derived + weights,
                               .dweight = moves_dweight ? args.dweight : MutableArray{},
                               .dbias = args.dbias,
                               .adds_to_dbias = adds_to_dbias};
  if (moves_dweight) args.dweight = {derived, DataType::f32};
  if (moves_dbias) args.dbias = {derived + weights, DataType::f32};
  launch();
  run.launch(job);
}

/// Without dx.
ConvGradientArgs conv_args(const Backward& backward, const Operation& operation, Signal dy) {
  const Run& run = backward.run;
  const LayerGradients targets = backward.targets_of(operation);
  return {.dy = dy,
          .x = run.signal(operation.x, run.plan.read_by_layer(operation).first),
          .weight = run.weights.of_layers[operation.layer.value_or(0)].weight,
          .saved_norm = run.note<ChannelNorm>(run.plan.notes[operation.result].table),
          .dweight = targets.weight,
          .dbias = targets.bias,
          .dgamma = targets.gamma,
          .dbeta = targets.beta};
}

Buffer rescale_mid(Run& run, const Operation& operation, const Buffer& dy) {
  const Extent extent = run.plan.extent_of(operation);
  Buffer dx = run.take(extent);
  run.launch(
      Rescale{.extent = extent,
              .references = run.plan.goals.references,
              .function = {run.program.layer_of(operation).mid},
              .x = laid_out(run.note<void>(run.plan.notes[operation.result].mid_input), extent),
              .dy = dy.signal,
              .dx = dx.signal});
  return dx;
}

/// The layer kernels stop at `pre`'s output.
void rescale_pre(Backward& backward, const Operation& operation, Problem problem,
                 ConvGradientArgs args) {
  Run& run = backward.run;
  const Region region = region_of(operation.x, run.plan.read_by_layer(operation));
  const Extent extent = backward.gradients.extent_of(region);
  const Buffer after_pre = run.take(extent);
  const Rescale job{extent,
                    run.plan.goals.references,
                    {std::exchange(problem.pre, {})},
                    args.x,
                    std::exchange(args.saved_norm, nullptr),
                    after_pre.signal};
  problem.norm = Norm::none;
  args.dx = after_pre.signal;
  run_conv_gradients(backward, operation, problem, args);
  backward.accumulate(region, job);
}

/// Interleaves `phases` groups of `source`'s channels, and zeros in place of the other phases.
/// The result has the positions `wanted` of that.
Buffer interleave(Run& run, Signal source, const Extent& one_phase, int64_t phases, int64_t stride,
                  Range wanted) {
  Buffer result = run.take(run.plan.extent(one_phase.channels, wanted.size()));
  pass::Map map{.values = run.values(source, one_phase.channels, wanted.size()),
                .merge = {.count = stride, .first = wanted.first},
                .spread = {.length = wanted.size()},
                .result = result.signal};
  Buffer zeros;
  if (phases < stride) {
    const Extent row{1, 1, one_phase.length, one_phase.type};
    zeros = run.take(row);
    run.launch(SumTerms{.extent = row, .result = zeros.signal});
    map.merge.rest = {zeros.signal.data, 0, 0};
    map.merge.rest_phase = phases;
  }
  run.launch(map);
  return result;
}

/// The `count` positions after `source`'s first or before its last, in reverse.
Buffer mirror(Run& run, Signal source, int64_t channels, int64_t count, bool is_after_first) {
  Buffer result = run.take(run.plan.extent(channels, count));
  run.launch(pass::Map{.values = run.values(source, channels, count + 1),
                       .spread = {.padding = pass::Padding::reflect,
                                  .first = is_after_first ? -count : count + 1,
                                  .length = count},
                       .result = result.signal});
  return result;
}

}  // namespace

void differentiate_layer(Backward& backward, const Operation& operation) {
  Run& run = backward.run;
  const Layer& layer = run.program.layer_of(operation);
  const Notes& notes = run.plan.notes[operation.result];
  const Extent extent = run.plan.extent_of(operation);
  Buffer dy = through_signs(run, extent, backward.take_dy(operation), layer.post, notes.post_signs);
  if (operation.addend && backward.wants(*operation.addend)) {
    backward.gradients.add(backward.read_by(operation, *operation.addend), dy);
  }
  if (!has_any(backward.targets_of(operation)) && !backward.wants(operation.x)) return;
  dy = through_signs(run, extent, std::move(dy), layer.mid, notes.mid_signs);
  if (notes.mid_input) dy = rescale_mid(run, operation, dy);

  const Range read = run.plan.read_by_layer(operation);
  ConvGradientArgs args = conv_args(backward, operation, dy.signal);
  const Problem problem = run.plan.problem_of(operation);
  if (run.plan.rescales() && !layer.pre.is_identity())
    return rescale_pre(backward, operation, problem, args);
  if (!backward.wants(operation.x)) return run_conv_gradients(backward, operation, problem, args);
  backward.gradients.accumulate(region_of(operation.x, read), [&](Signal addend, MutableSignal dx) {
    args.dx_addend = addend;
    args.dx = dx;
    run_conv_gradients(backward, operation, problem, args);
  });
}

void differentiate_weights(Backward& backward, const Operation& operation, Signal dy) {
  if (!has_any(backward.targets_of(operation))) return;
  remake(backward.run, operation.x);
  run_conv_gradients(backward, operation, backward.run.plan.problem_of(operation),
                     conv_args(backward, operation, dy));
  backward.mark_written(operation);
}

/// With a stride, zeros between the gradients make it a filter of stride 1.
void differentiate_filter(Backward& backward, const Operation& operation) {
  Run& run = backward.run;
  const Layer& layer = end_of<Pass::Filter>(operation).layer;
  const int64_t length = run.plan.length_of(operation.x);
  Extent extent = run.plan.extent_of(operation);
  Buffer dy = backward.take_dy(operation);
  if (layer.stride > 1) {
    const int64_t spread_length = (extent.length - 1) * layer.stride + 1;
    dy = interleave(run, dy.signal, extent, 1, layer.stride, {0, spread_length});
    extent.length = spread_length;
  }
  if (const LayerGradients targets = backward.targets_of(operation); has_any(targets)) {
    extent.taps = is_present(targets.weight) ? layer.kernel_size : 1;
    const Block parts = backward.launch_with_parts(RowSums{.extent = extent,
                                                           .dy = dy.signal,
                                                           .x = run.signal(operation.x),
                                                           .x_length = length,
                                                           .first = -layer.pad_left,
                                                           .dilation = layer.dilation});
    backward.sum_parts(extent, parts, extent.channels * extent.taps, targets.weight, targets.bias);
  }
  if (!backward.wants(operation.x)) return;
  backward.gradients.accumulate(backward.all_of(operation.x), [&](Signal addend, MutableSignal dx) {
    pass::Filter filter{.values = run.values(dy.signal, extent.channels, extent.length),
                        .weight = {run.note<float>(run.plan.notes[operation.result].table)},
                        .kernel_size = layer.kernel_size,
                        .dilation = layer.dilation,
                        .first = layer.pad_left - graph::span_of(layer),
                        .length = length,
                        .result = dx};
    append_sum(filter.after, addend);
    run.launch(filter);
  });
}

void differentiate_pad(Backward& backward, const Operation& operation) {
  Run& run = backward.run;
  const Pass::Map& map = end_of<Pass::Map>(operation);
  const View x = operation.x;
  const int64_t length = run.plan.length_of(x);
  const int64_t left = -map.spread.first;
  const int64_t right = map.pad_right;
  const Buffer dy = backward.take_dy(operation);
  const auto from = [&](int64_t position) { return run.moved(dy.signal, 0, position); };
  const auto add = [&](int64_t first, int64_t count, Buffer term) {
    backward.gradients.add(region_of(x, {first, first + count}), std::move(term));
  };
  add(0, length, {from(left), dy.block});

  const auto add_side = [&](bool is_left, int64_t count) {
    const int64_t start = is_left ? 0 : left + length;
    if (map.spread.padding == pass::Padding::circular) {
      add(is_left ? length - count : 0, count, {from(start), dy.block});
    } else if (map.spread.padding == pass::Padding::replicate) {
      add(is_left ? 0 : length - 1, 1,
          backward.sum_rows(run.plan.extent(x.channels, count), from(start), {}));
    } else if (map.spread.padding == pass::Padding::reflect) {
      add(is_left ? 1 : length - 1 - count, count,
          mirror(run, from(is_left ? start : start - 1), x.channels, count, !is_left));
    }
  };
  if (left > 0) add_side(true, left);
  if (right > 0) add_side(false, right);
}

/// Neighbouring phases go back together, and others one by one.
void differentiate_spread(Backward& backward, const Operation& operation) {
  Run& run = backward.run;
  const pass::Spread& spread = end_of<Pass::Map>(operation).spread;
  const Extent one_phase =
      run.plan.extent(operation.x.channels, run.plan.extent_of(operation).length);
  const Buffer dy = backward.take_dy(operation);
  const int64_t together = spread.spacing == 1 ? spread.stride : 1;
  for (int64_t phase = 0; phase < spread.phases; phase += together) {
    const int64_t start = spread.first + phase * spread.spacing;
    const Range covered = graph::intersection({start, start + one_phase.length * spread.stride},
                                              {0, run.plan.length_of(operation.x)});
    if (covered.is_empty()) continue;
    backward.gradients.add(region_of(operation.x, covered),
                           interleave(run, run.moved(dy.signal, phase * one_phase.channels, 0),
                                      one_phase, std::min(together, spread.phases - phase),
                                      spread.stride, covered.moved(-start)));
  }
}

void differentiate_merge(Backward& backward, const Operation& operation) {
  Run& run = backward.run;
  const Pass::Map& map = end_of<Pass::Map>(operation);
  const Extent extent = run.plan.extent_of(operation);
  const int64_t count = map.merge.count;
  const int64_t length = run.plan.length_of(operation.x);
  const Buffer dy = backward.take_dy(operation);
  const Buffer phases = run.take(run.plan.extent(count * extent.channels, length));
  run.launch(pass::Map{
      .values = run.values(dy.signal, extent.channels, extent.length),
      .spread = {.first = -map.merge.first, .stride = count, .phases = count, .length = length},
      .result = phases.signal});
  backward.gradients.add(backward.all_of(operation.x), phases);
  if (!map.rest) return;
  backward.gradients.add(backward.all_of(*map.rest),
                         {run.moved(phases.signal, operation.x.channels, 0), phases.block});
}

}  // namespace atrous::training
