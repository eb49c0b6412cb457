#include "atrous/network.hpp"

#include <utility>

#include "graph/run.hpp"

namespace atrous {

Network::Network(const Graph& graph) : program_(graph::compile(graph)) {}

Schedule Network::schedule(const NetworkShape& shape, const Context& context) const {
  const NetworkKernels& kernels = network_kernels(selected_backend(context));
  return Schedule(std::make_shared<graph::Plan>(program_, shape, context, kernels));
}

Schedule::Schedule(std::shared_ptr<const graph::Plan> plan) : plan_(std::move(plan)) {}

std::vector<Schedule::OutputShape> Schedule::output_shapes() const {
  const graph::Program& program = *plan_->program;
  std::vector<OutputShape> shapes;
  shapes.reserve(program.outputs.size());
  for (const graph::View& output : program.outputs) {
    shapes.push_back({output.channels, plan_->ranges.extent(output).size()});
  }
  return shapes;
}

std::size_t Schedule::workspace_bytes() const { return plan_->workspace_bytes(); }

std::vector<Schedule::Stage> Schedule::stages() const {
  const graph::Program& program = *plan_->program;
  std::vector<Stage> stages;
  for (const graph::Launch& launch : plan_->launches) {
    Stage stage{.layers = {}, .is_chain = launch.chain != nullptr};
    for (int i = launch.first; i < launch.first + launch.count; ++i) {
      const graph::Operation& operation = program.operations[i];
      if (operation.layer) stage.layers.push_back(program.sources[*operation.layer].conv);
      if (const auto* filter = operation.ending<graph::Pass::Filter>()) {
        stage.layers.push_back(filter->conv);
      }
      if (const auto* wide = operation.ending<graph::Pass::Wide>())
        stage.layers.push_back(wide->conv);
    }
    if (!stage.layers.empty()) stages.push_back(std::move(stage));
  }
  return stages;
}

void Schedule::run(const NetworkArgs& args, const Context& context) const {
  graph::run(*plan_, args, context);
}

}  // namespace atrous
