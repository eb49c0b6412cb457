// Operators on whole networks. Both give an empty list if the inputs do not fit the graph.
#include <torch/csrc/stable/library.h>

#include <optional>
#include <vector>

#include "call.hpp"
#include "network_arguments.hpp"

namespace atrous::binding {
namespace {

Tensors run_network(const Tensor& graph, const Tensors& inputs, const Tensors& parameters,
                    std::int64_t flag_bits) {
  const Flags flags{flag_bits};
  KnownNetwork& network = KnownNetwork::find(graph);
  const std::optional<NetworkShape> shape = shape_of(network, inputs, flags);
  if (!shape) return {};
  const Place place = Place::of(inputs.front());
  Call call(place, flags);
  const auto scheduled = network.schedule(*shape, place, call.context());
  if (!scheduled) return {};
  const Schedule& schedule = scheduled->schedule;

  Views views(place);
  const std::vector<LayerWeights> weights =
      weights_of(network, parameters, views, shape->type, flags);
  const std::vector<Signal> input_signals = signals_of(inputs, views, shape->type);
  Tensors outputs;
  const std::vector<MutableSignal> output_signals =
      allocate_outputs(schedule.output_shapes(), shape->batch, shape->type, place, outputs);
  const NetworkArgs args{.inputs = input_signals, .weights = weights, .outputs = output_signals};
  const Context& context = call.launch_context(schedule.workspace_bytes());
  scheduled->run(context, [&] { schedule.run(args, context); }, args);
  return outputs;
}

/// The number of stages, then for each: whether it is a chain, its number of layers, and those.
std::vector<std::int64_t> list_stages(const Tensor& graph, const Tensors& inputs,
                                      std::int64_t flag_bits) {
  const Flags flags{flag_bits};
  KnownNetwork& network = KnownNetwork::find(graph);
  const std::optional<NetworkShape> shape = shape_of(network, inputs, flags);
  if (!shape) return {};
  const Place place = Place::of(inputs.front());
  const Call call(place, flags);
  const auto scheduled = network.schedule(*shape, place, call.context());
  if (!scheduled) return {};

  const std::vector<Schedule::Stage> stages = scheduled->schedule.stages();
  std::vector<std::int64_t> list{std::ssize(stages)};
  for (const auto& [layers, is_chain] : stages) {
    list.insert(list.end(), {is_chain, std::ssize(layers)});
    list.insert(list.end(), layers.begin(), layers.end());
  }
  return list;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_run_network", TORCH_BOX(&run_network));
  library.impl("_network_stages", TORCH_BOX(&list_stages));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(atrous, library) {
  library.def(
      "_run_network(Tensor graph, Tensor[] inputs, Tensor[] parameters, int flags) -> Tensor[]");
  library.def("_network_stages(Tensor graph, Tensor[] inputs, int flags) -> int[]");
}

STABLE_TORCH_LIBRARY_IMPL(atrous, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(atrous, CUDA, library) { implement(library); }

}  // namespace atrous::binding
