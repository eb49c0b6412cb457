#include <cmath>
#include <set>

#include "support/chain_emulator.hpp"
#include "support/network_case.hpp"
#include "training/run.hpp"

namespace atrous::test {
namespace {

training::Plan plan_for(const Graph& graph, const NetworkShape& shape, const TrainingGoals& goals,
                        const NetworkKernels& kernels) {
  return {std::make_shared<graph::Program>(training::lower(graph, {}, goals)),
          shape,
          goals,
          {},
          kernels};
}

template <class Pass>
void rehearse_and_run(const training::Plan& plan, const TrainingArgs& args, const Pass& pass) {
  const Context context;
  training::Run rehearsal(plan, args, context);
  pass(rehearsal);
  const training::Rehearsal rehearsed = rehearsal.end_rehearsal();
  const Workspace workspace(context, rehearsed.workspace_bytes());
  training::Run run(plan, args, workspace.context(), rehearsed);
  pass(run);
}

/// The outputs, and then the goals' gradients.
std::vector<Tensor> train(NetworkCase& network, const training::Plan& plan) {
  std::vector<Tensor> results;
  std::vector<Tensor> given;
  std::vector<Signal> x;
  std::vector<Signal> dy;
  std::vector<MutableSignal> y;
  std::vector<MutableSignal> dx;
  Random random(1);
  for (const graph::View& output : plan.program->outputs) {
    const Tensor blank(plan.shape.type, plan.shape.batch, output.channels, plan.length_of(output));
    y.push_back(results.emplace_back(blank).signal());
    random.fill(given.emplace_back(blank), -1, 1);
    dy.push_back(given.back().signal());
  }
  for (Tensor& input : network.inputs) {
    dx.push_back(plan.goals.inputs[x.size()] ? results.emplace_back(input).signal()
                                             : MutableSignal{});
    x.push_back(input.signal());
  }
  std::vector<LayerGradients> dweights(network.parameters.size());
  for (std::size_t i = 0; i < dweights.size(); ++i) {
    if (!plan.goals.weights[i]) continue;
    dweights[i] = {results.emplace_back(network.parameters[i].weight).array(),
                   results.emplace_back(network.parameters[i].bias).array()};
  }
  std::vector<Workspace> blocks;
  std::vector<void*> saved(plan.saved_bytes.size());
  std::ranges::transform(plan.saved_bytes, saved.begin(), [&](std::size_t bytes) {
    return blocks.emplace_back(Context{}, bytes).context().workspace;
  });
  const std::vector<LayerWeights> weights = network.weights();
  const TrainingArgs args{{x, weights, y}, saved};
  rehearse_and_run(plan, args, training::run_forward);
  rehearse_and_run(plan, args, [&](training::Run& run) {
    training::run_backward(run, {dy, dx, dweights, true});
  });
  return results;
}

/// Rounding may flip the odd gate.
void expect_close(const Values& found, const Values& wanted) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    error += std::abs(found[i] - wanted[i]);
    size += std::abs(wanted[i]);
  }
  EXPECT_LE(error, 2e-4 * size + 1e-6);
}

TEST(ChainedTraining, RandomGraphsGiveTheGradientsOfTheirLayersAlone) {
  std::set<std::string> seen;
  for (std::uint64_t seed = 0; seed < 1000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    auto [graph, lengths] =
        random_graph(random, seed % 16 == 0 ? GraphLimits{50, 250} : GraphLimits{4, 1500});
    const bool trains = seed % 3 == 0;
    for (Graph::Node& node : graph.nodes) {
      auto* const conv = std::get_if<Graph::Conv>(&node);
      if (conv == nullptr || random.between(0, 9) == 0) continue;
      Layer& layer = conv->layer;
      layer.post = {};
      if (trains) layer.mid = {};
      if (trains) layer.norm = Norm::none;
    }
    NetworkCase network(graph, {random.between(1, 2), lengths}, seed);
    TrainingGoals goals;
    for (std::size_t i = 0; i < network.inputs.size(); ++i) {
      goals.inputs.push_back(random.between(0, 4) > 0);
    }
    for (std::size_t i = 0; i < network.parameters.size(); ++i) {
      goals.weights.push_back(trains && random.between(0, 4) > 0);
    }
    const ChainEmulator emulator({random.pick({1, 1, 7, 132}), 0.01F});
    const training::Plan chained = plan_for(graph, network.shape, goals, emulator);
    if (chained.chained_runs.empty()) continue;

    const auto found = train(network, chained);
    const auto wanted = train(network, plan_for(graph, network.shape, goals, NetworkKernels()));
    for (std::size_t i = 0; i < found.size(); ++i) {
      if (found[i].present()) expect_close(found[i].values(), wanted[i].values());
    }
    const auto note = [&](const char* feature, bool is_there) {
      if (is_there) seen.insert(feature);
    };
    for (const training::ChainedRun& run : chained.chained_runs) {
      note("trained", !run.trained.empty());
      note("forked", run.given.size() > 1);
      note("joined", run.found.size() > 1);
      note("summed", !std::ranges::all_of(run.backward->program->operations,
                                          [](const auto& step) { return !!step.layer; }));
    }
    for (const chain::Job& job : emulator.jobs()) {
      if (!job.gates[0].pre.exist() || !job.gates[0].mid.exist()) continue;
      note(job.fold == 1 ? "unfolded" : "folded", true);
      note("strided", job.stride.value() > 1);
      note("tiled", job.tiles_per_class.value() > 1);
    }
  }
  EXPECT_EQ(seen, (std::set<std::string>{"trained", "forked", "joined", "summed", "folded",
                                         "unfolded", "strided", "tiled"}));
}

TEST(ChainedTraining, FrozenNarrowNetworksSaveLessThanTwoTensors) {
  const ChainEmulator h100({.multiprocessors = 132});
  for (const auto& [graph, batch, channels, length] :
       {std::tuple{profile_graph(), 64, 64, 2114}, {splice_graph(), 12, 32, 15000}}) {
    const std::size_t sets = training::lower(graph, {}, {}).parameters.size();
    const training::Plan plan =
        plan_for(graph, {batch, {length}}, {{true}, std::vector(sets, false)}, h100);
    EXPECT_EQ(plan.chained_runs.size(), 1U);
    EXPECT_EQ(plan.saved_bytes.size(), 1U);
    EXPECT_LT(plan.saved_bytes.front(), sizeof(float) * 2 * batch * channels * length);
  }
}

}  // namespace
}  // namespace atrous::test
