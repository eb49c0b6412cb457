#include <algorithm>
#include <set>

#include "graph/plan.hpp"
#include "support/chain_emulator.hpp"
#include "support/network_case.hpp"

namespace atrous::test {
namespace {

/// Makes the cost model chain whatever it can.
constexpr float slow_memory = 0.01F;

graph::Plan plan_for_h100(const Graph& graph, const NetworkShape& shape) {
  static const ChainEmulator h100({.multiprocessors = 132});
  return {std::make_shared<graph::Program>(graph), shape, {}, h100};
}

bool is_all_chains(const graph::Plan& plan) {
  return std::ranges::all_of(plan.launches, [](const auto& launch) { return !!launch.chain; });
}

/// The memory of a job's samples in one of its tensors.
graph::Range bytes_of(const chain::Job& job, int transfer) {
  const chain::Transfer& tensor = job.transfers[transfer];
  const int64_t sample =
      tensor.signal.batch_stride * size_of(tensor.is_interleaved ? DataType::f32 : job.type);
  const graph::Range bytes{job.first_sample * sample, job.tile(job.tiles).sample * sample};
  return bytes.moved(reinterpret_cast<std::intptr_t>(tensor.signal.data));
}

bool stores_where_other_works(const chain::Job& job, const chain::Job& other) {
  for (const chain::Step& step : std::span(job.steps, job.step_count)) {
    for (int i = 0; step.store != chain::no_transfer && i < other.transfer_count; ++i) {
      if (!intersection(bytes_of(job, step.store), bytes_of(other, i)).is_empty()) return true;
    }
  }
  return false;
}

TEST(Chains, LaunchesThatOverlapShareNoMemory) {
  const ChainEmulator emulator({1, slow_memory});
  NetworkCase network(splice_graph(2), {3, {10400}});
  network.kernels = &emulator;
  network.expect_correct({});
  const std::vector<chain::Job>& jobs = emulator.jobs();
  ASSERT_GE(std::ranges::count(jobs, true, &chain::Job::is_independent), 7);
  EXPECT_FALSE(jobs.front().is_independent);
  for (std::size_t i = 1; i < jobs.size(); ++i) {
    if (!jobs[i].is_independent) continue;
    EXPECT_FALSE(stores_where_other_works(jobs[i], jobs[i - 1])) << i;
    EXPECT_FALSE(stores_where_other_works(jobs[i - 1], jobs[i])) << i;
  }
}

TEST(Chains, RandomGraphsMatchTheOracleInEveryKindOfChain) {
  std::set<std::string> seen;
  for (std::uint64_t seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const GraphLimits limits = seed % 8 == 0 ? GraphLimits{70, 250} : GraphLimits{6, 2500};
    const auto [graph, lengths] = random_graph(random, limits);
    const DataType type = random.pick({DataType::f32, DataType::f32, DataType::f16});
    const ChainEmulator emulator(
        {random.pick({1, 1, 7, 132}),
         random.pick({slow_memory, slow_memory, chain::Machine{}.memory_bytes_per_cycle})});
    NetworkCase network(graph, {random.between(1, 2), lengths, type}, seed);
    network.kernels = &emulator;
    network.expect_correct({});

    const auto note = [&](const char* feature, bool is_there) {
      if (is_there) seen.insert(feature);
    };
    for (const chain::Job& job : emulator.jobs()) {
      note(job.fold == 1 ? "unfolded" : "folded", true);
      note("strided", job.stride.value() > 1);
      note(job.slots == 2 ? "two slots" : "three slots", true);
      note("halved", job.first_sample > 0);
      note("tiled", job.tiles_per_class.value() > 1);
      note("interleaved", job.transfers[0].is_interleaved);
      for (const chain::Step& step : std::span(job.steps, job.step_count)) {
        note("recalled", step.moves.recalls);
        note("loaded", step.load != chain::no_transfer);
        note("spaced", job.fold == 2 && step.advances[1] > 1);
      }
    }
  }
  EXPECT_EQ(seen, (std::set<std::string>{"halved", "unfolded", "folded", "strided", "tiled",
                                         "interleaved", "recalled", "loaded", "spaced", "two slots",
                                         "three slots"}));
}

TEST(Chains, HeadsOfEveryFormMatchTheOracle) {
  std::set<std::pair<chain::Form, int>> seen;
  for (std::uint64_t seed = 0; seed < 24 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Layer head{.in_channels = random.pick({17, 33}),
                     .out_channels = random.between(1, chain::head_channels),
                     .kernel_size = seed % 4 == 0 ? 1 : random.between(20, 45),
                     .dilation = random.between(1, 3),
                     .pad_left = random.between(0, 60),
                     .pad_right = random.between(0, 60)};
    Graph graph;
    const int x = graph.add(Graph::Conv{{1, head.in_channels}, graph.add(Graph::Input{1})});
    graph.outputs = {graph.add(Graph::Conv{head, x})};
    const ChainEmulator emulator({random.pick({1, 132}), slow_memory});
    NetworkCase network(graph, {1, {random.between(140, 400)}}, seed);
    network.kernels = &emulator;
    network.expect_correct({});
    for (const chain::Job& job : emulator.jobs()) {
      seen.emplace(job.steps[job.step_count - 1].form, job.fold);
    }
  }
  for (const chain::Form form : {chain::Form::stacked, chain::Form::exact}) {
    EXPECT_TRUE(seen.contains({form, 1}) && seen.contains({form, 2}));
  }
}

TEST(Chains, LongRowsTakeNoMoreTensorsThanShortOnes) {
  // A trunk on both sides of a launch, and the splice network's side sum too.
  for (const auto& [graph, batch, channels, length, tensors] :
       {std::tuple{profile_graph(), 512, 64, 2114, 2}, {splice_graph(), 32, 32, 15000, 4}}) {
    for (const int64_t stretch : {1, 3, 10, 100}) {
      const int64_t tensor_bytes = stretch * length * batch * channels * int64_t{sizeof(float)};
      EXPECT_LE(plan_for_h100(graph, {batch, {stretch * length}}).arena_bytes,
                tensors * tensor_bytes);
    }
  }
}

TEST(Chains, NarrowNetworksTakeFewLaunches) {
  for (const graph::Plan& plan :
       {plan_for_h100(splice_graph(), {32, {15000}}), plan_for_h100(splice_graph(), {1, {10101}}),
        plan_for_h100(profile_graph(), {512, {2114}})}) {
    EXPECT_TRUE(is_all_chains(plan));
    EXPECT_LE(plan.launches.size(), 12U);
  }
}

TEST(Chains, NoneRunsWithoutTf32OrOnWideLayersOrHugeRows) {
  for (const graph::Plan& plan :
       {plan_for_h100(splice_graph(), {.batch = 32, .lengths = {15000}, .allow_tf32 = false}),
        plan_for_h100(splice_graph(65), {32, {15000}}),
        plan_for_h100(splice_graph(), {1, {int64_t{1} << 31}})}) {
    EXPECT_TRUE(std::ranges::none_of(plan.launches, [](const auto& one) { return !!one.chain; }));
  }
}

TEST(Chains, EachWeightHasAPlaceOfItsOwn) {
  for (const int fold : {1, 2}) {
    for (int slices = 1; slices <= 4 / fold; slices *= 2) {
      for (const auto& [taps, spacing] : {std::pair{1, 1}, {2, 1}, {3, 5}, {41, 1}, {75, 2}}) {
        const chain::WeightLayout layout{fold, taps, spacing, slices};
        std::set<int> places;
        for (int item = 0; item < layout.blocks() * 2 * slices; ++item) {
          for (int row = 0; row < chain::rows / fold; ++row) {
            places.insert(layout.byte_of(item / (2 * slices), row, item % (2 * slices)));
          }
        }
        const int bytes = chain::packed_bytes(layout) - chain::channel_table_bytes;
        EXPECT_EQ(std::ssize(places), bytes / 16);
        EXPECT_EQ(*places.rbegin(), bytes - 16);
      }
    }
  }
}

}  // namespace
}  // namespace atrous::test
