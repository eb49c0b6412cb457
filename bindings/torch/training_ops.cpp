// Operators that train whole networks. python/atrous/_training/node.py names them.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <span>
#include <utility>

#include "call.hpp"
#include "network_arguments.hpp"
#include "training/parameters.hpp"

namespace atrous::binding {
namespace {

/// One for each input, and then for each parameter: whether its gradient is wanted.
using Wanted = std::vector<std::int64_t>;

/// What every operator here makes of its first arguments.
class TrainingCall {
 public:
  TrainingCall(const Tensor& graph, const Tensors& inputs, const Tensors& parameters,
               const Wanted& goals, Flags flags, std::int64_t references)
      : network(KnownNetwork::find(graph)),
        shape(shape_of(network, inputs, flags)),
        place(Place::of(inputs.front())),
        call(place, flags),
        views(place) {
    if (!shape) return;
    weights = weights_of(network, parameters, views, shape->type, flags);
    check_count("goals", goals.size(), inputs.size() + parameters.size());
    scheduled = network.schedule(*shape, read_goals(inputs, goals, flags, references), place,
                                 call.context());
  }

  static void check_count(const char* name, std::size_t given, std::size_t wanted) {
    if (given != wanted) refuse("training takes ", wanted, " ", name, ", but got ", given);
  }

  [[nodiscard]] DataType type() const { return shape.value_or(NetworkShape{}).type; }

  Signal view_input(const Tensor& x) {
    const Shape sizes = x.sizes();
    if (!is_mask(x)) return views.signal("x", x, sizes, type());
    return Signal::dense(views.table("a mask", x, sizes, aoti_torch_dtype_bool()), sizes[1],
                         sizes[2]);
  }

  KnownNetwork& network;
  std::optional<NetworkShape> shape;
  Place place;
  Call call;
  Views views;
  std::vector<LayerWeights> weights;
  std::optional<Scheduled<TrainingSchedule>>
      scheduled;  ///< Empty if the inputs do not fit the graph.

 private:
  [[nodiscard]] TrainingGoals read_goals(const Tensors& inputs, const Wanted& wanted, Flags flags,
                                         std::int64_t references) const {
    auto next = wanted.begin() + std::ssize(network.input_channels());
    TrainingGoals goals{.inputs = {wanted.begin(), next},
                        .copies_weights = flags.autocast(),
                        .references = references};
    for (const KnownNetwork::Signature& signature : network.signatures()) {
      const auto first = std::exchange(next, next + std::ssize(signature.parameters));
      goals.weights.push_back(std::any_of(first, next, std::identity()));
    }
    if (std::ranges::any_of(inputs, is_mask)) {
      std::ranges::transform(inputs, std::back_inserter(goals.masks), is_mask);
    }
    return goals;
  }
};

/// Each norm with batch statistics has three settings: whether it has running statistics, whether
/// it counts batches, and its momentum, which is NaN for a cumulative average. `buffers` holds
/// those that it has.
std::vector<NormUpdate> read_updates(TrainingCall& training, const Tensors& buffers,
                                     std::span<const double> settings) {
  std::vector<NormUpdate> updates;
  std::size_t taken = 0;
  const auto next = [&]() -> const Tensor& {
    if (taken == buffers.size()) refuse("a norm's buffer is missing");
    return buffers[taken++];
  };
  for (const KnownNetwork::Signature& signature : training.network.signatures()) {
    NormUpdate& update = updates.emplace_back();
    if (signature.batch_channels == 0) continue;
    if (settings.size() < 3) refuse("a norm's settings are missing");
    if (settings[0] != 0) {
      update.running_mean = training.views.buffer("running_mean", next(), signature.batch_channels);
      update.running_var = training.views.buffer("running_var", next(), signature.batch_channels);
    }
    if (settings[1] != 0)
      update.batches_tracked = training.views.counter("num_batches_tracked", next());
    update.momentum = std::isnan(settings[2]) ? std::nullopt : std::optional(settings[2]);
    settings = settings.subspan(3);
  }
  TrainingCall::check_count("buffers", buffers.size(), taken);
  return updates;
}

/// For each output, whether the backward pass reads it. Empty if the inputs do not fit the graph.
std::vector<std::int64_t> list_kept(const Tensor& graph, const Tensors& inputs,
                                    const Tensors& parameters, const Wanted& goals,
                                    std::int64_t flags, std::int64_t references) {
  const TrainingCall training(graph, inputs, parameters, goals, {flags}, references);
  std::vector<std::int64_t> kept;
  if (!training.scheduled) return kept;
  for (std::size_t i = 0; i < training.network.graph().outputs.size(); ++i) {
    kept.push_back(training.scheduled->schedule.keeps_output(i));
  }
  return kept;
}

/// The outputs, and then the saved blocks. Empty if the inputs do not fit the graph.
Tensors train_forward(const Tensor& graph, const Tensors& inputs, const Tensors& parameters,
                      const Wanted& goals, std::int64_t flags, std::int64_t references,
                      const Tensors& buffers, const std::vector<double>& norm_settings,
                      const std::vector<std::int64_t>& draw_fields) {
  TrainingCall training(graph, inputs, parameters, goals, {flags}, references);
  if (!training.scheduled) return {};
  const Scheduled<TrainingSchedule>& scheduled = *training.scheduled;
  const TrainingSchedule& schedule = scheduled.schedule;
  const DataType type = training.type();
  const std::vector<NormUpdate> updates = read_updates(training, buffers, norm_settings);
  const std::vector<MaskDraw> draws = draws_of(draw_fields);
  std::vector<Signal> input_signals(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (std::ranges::count(draws, i, &MaskDraw::input) > 0) continue;
    input_signals[i] = training.view_input(inputs[i]);
  }

  Tensors results;
  const std::vector<MutableSignal> outputs = allocate_outputs(
      schedule.output_shapes(), inputs.front().sizes()[0], type, training.place, results);
  std::vector<void*> saved;
  for (const std::size_t bytes : schedule.saved_bytes()) {
    const auto size = static_cast<std::int64_t>(bytes);
    results.push_back(allocate(training.place, {size}, aoti_torch_dtype_uint8()));
    saved.push_back(results.back().data_ptr());
  }
  const TrainingArgs args{{input_signals, training.weights, outputs}, saved, updates, draws};
  Call& call = training.call;
  const Context& context =
      call.launch_context(schedule.forward_workspace_bytes(args, call.context()));
  scheduled.run(context, [&] { schedule.forward(args, context); }, args);
  training.views.write_back();
  return results;
}

/// Allocates the wanted gradients, each like its input or parameter.
struct Targets {
  Targets(const TrainingCall& training, const Tensors& sources, const Tensors& parameters,
          const Wanted& wanted, std::int64_t batch) {
    TrainingCall::check_count("wishes", wanted.size(), sources.size() + parameters.size());
    auto is_wanted = wanted.begin();
    const auto like = [&](const Tensor& source, Shape shape) {
      if (*is_wanted++ == 0) return MutableArray{};
      const DataType type = type_of("a parameter", source);
      tensors.push_back(allocate(training.place, shape, dtype_of(type)));
      return MutableArray{tensors.back().data_ptr(), type};
    };
    for (const Tensor& x : sources) {
      const SignalShape shape{batch, x.sizes()[1], x.sizes()[2]};
      inputs.push_back(MutableSignal::dense(like(x, shape).data, shape[1], shape[2]));
    }
    auto parameter = parameters.begin();
    for (const KnownNetwork::Signature& signature : training.network.signatures()) {
      LayerGradients& gradients = weights.emplace_back();
      for (const graph::Parameter& described : signature.parameters) {
        const MutableArray target = like(*parameter, parameter->sizes());
        ++parameter;
        if (target.data == nullptr) continue;
        const auto member = training::gradient_member(described.member);
        if (member == nullptr) refuse(described.name, " has no gradient");
        gradients.*member = target;
      }
    }
  }

  Tensors tensors;
  std::vector<MutableSignal> inputs;
  std::vector<LayerGradients> weights;
};

/// Returns the wanted gradients only. `saved` holds the kept outputs, and then the saved blocks.
/// `dys` holds the gradients of the outputs that `has_dy` marks.
Tensors train_backward(const Tensor& graph, const Tensors& inputs, const Tensors& parameters,
                       const Wanted& goals, std::int64_t flags, std::int64_t references,
                       const Tensors& saved, const Tensors& dys, const Wanted& has_dy,
                       bool uses_up_saved, const Wanted& wanted) {
  TrainingCall training(graph, inputs, parameters, goals, {flags}, references);
  if (!training.scheduled) refuse("an input has changed its shape since the forward pass");
  const Scheduled<TrainingSchedule>& scheduled = *training.scheduled;
  const TrainingSchedule& schedule = scheduled.schedule;
  const DataType type = training.type();
  Views& views = training.views;

  std::vector<Signal> input_signals(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (schedule.keeps_input(i)) input_signals[i] = training.view_input(inputs[i]);
  }
  const std::int64_t batch = inputs.front().sizes()[0];
  const std::int64_t gradient_batch =
      references == 0 ? batch : batch / (references + 1) * references;
  std::size_t next_saved = 0;
  std::size_t next_dy = 0;
  std::vector<MutableSignal> outputs;
  std::vector<Signal> output_gradients;
  for (const auto [channels, length] : schedule.output_shapes()) {
    const std::size_t i = outputs.size();
    const SignalShape shape{batch, channels, length};
    const Signal y = schedule.keeps_output(i)
                         ? views.signal("y", saved.at(next_saved++), shape, type)
                         : Signal{};
    outputs.push_back({const_cast<void*>(y.data), y.batch_stride, y.channel_stride});
    output_gradients.push_back(
        has_dy.at(i) != 0
            ? views.signal("dy", dys.at(next_dy++), {gradient_batch, channels, length}, type)
            : Signal{});
  }
  std::vector<void*> blocks;
  for (const std::size_t bytes : schedule.saved_bytes()) {
    blocks.push_back(const_cast<void*>(views.table("a saved block", saved.at(next_saved++),
                                                   {static_cast<std::int64_t>(bytes)},
                                                   aoti_torch_dtype_uint8())));
  }

  Targets targets(training, inputs, parameters, wanted, gradient_batch);
  const TrainingArgs args{{input_signals, training.weights, outputs}, blocks};
  const GradientArgs gradients{output_gradients, targets.inputs, targets.weights, uses_up_saved};
  Call& call = training.call;
  const Context& context =
      call.launch_context(schedule.backward_workspace_bytes(args, gradients, call.context()));
  scheduled.run(context, [&] { schedule.backward(args, gradients, context); }, args, gradients);
  return std::move(targets.tensors);
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_training_keeps", TORCH_BOX(&list_kept));
  library.impl("_train_forward", TORCH_BOX(&train_forward));
  library.impl("_train_backward", TORCH_BOX(&train_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(atrous, library) {
  const std::string shared =
      "(Tensor graph, Tensor[] inputs, Tensor[] parameters, int[] goals, int flags, int references";
  library.def(("_training_keeps" + shared + ") -> int[]").c_str());
  library.def(("_train_forward" + shared +
               ", Tensor(a!)[] buffers, float[] norm_settings, int[] draws) -> Tensor[]")
                  .c_str());
  library.def(("_train_backward" + shared +
               ", Tensor[] saved, Tensor[] dys, int[] has_dy, bool uses_up_saved, int[] wanted) -> "
               "Tensor[]")
                  .c_str());
}

STABLE_TORCH_LIBRARY_IMPL(atrous, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(atrous, CUDA, library) { implement(library); }

}  // namespace atrous::binding
