// atrous_time_plans SECONDS > TIMINGS: times every plan of one layer after another on the GPU.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "tuner/device_calls.hpp"
#include "tuner/timings.hpp"

namespace atrous::tuner {
namespace {

constexpr int rounds = 5;
constexpr float contender_ratio = 1.25F;  // Slower plans are timed only once.
constexpr float burst_ms = 0.15F;

using Graph = std::unique_ptr<CUgraphExec_st, decltype(&cudaGraphExecDestroy)>;
using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event));
  return {event, cudaEventDestroy};
}

Graph capture(const LayerCalls& calls, Pass pass, cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  calls.run(pass);
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&runnable, graph, 0));
  check(cudaGraphDestroy(graph));
  return {runnable, cudaGraphExecDestroy};
}

struct Candidate {
  std::string words;
  Graph graph;
  Event start = make_event();
  Event stop = make_event();
  std::vector<float> samples{};  // Milliseconds for one replay.
};

/// Under load, times drift by 5% within seconds, so plans take turns in short bursts.
void time_round(const std::vector<Candidate*>& candidates, int replays, cudaStream_t stream) {
  for (const Candidate* candidate : candidates) {
    check(cudaGraphLaunch(candidate->graph.get(), stream));
    check(cudaEventRecord(candidate->start.get(), stream));
    for (int i = 0; i < replays; ++i) check(cudaGraphLaunch(candidate->graph.get(), stream));
    check(cudaEventRecord(candidate->stop.get(), stream));
  }
  check(cudaStreamSynchronize(stream));
  for (Candidate* candidate : candidates) {
    float ms = 0;
    check(cudaEventElapsedTime(&ms, candidate->start.get(), candidate->stop.get()));
    candidate->samples.push_back(ms / static_cast<float>(replays));
  }
}

void time_in_turn(std::vector<Candidate>& candidates, cudaStream_t stream) {
  std::vector<Candidate*> contenders;
  contenders.reserve(candidates.size());
  for (Candidate& candidate : candidates) contenders.push_back(&candidate);
  time_round(contenders, 1, stream);
  const auto first_ms = [](const Candidate* candidate) { return candidate->samples.front(); };
  const float best = first_ms(std::ranges::min(contenders, {}, first_ms));
  std::erase_if(contenders,
                [&](const Candidate* one) { return first_ms(one) > contender_ratio * best; });
  std::mt19937 random(0);
  for (int round = 1; round < rounds; ++round) {
    std::ranges::shuffle(contenders, random);
    time_round(contenders, 1 + static_cast<int>(burst_ms / best), stream);
  }
}

Timings time_pass(int layer, const LayerCalls& calls, Pass pass, cudaStream_t stream) {
  const plan::Planned kernel = pass == Pass::input_gradient    ? plan::Planned::input_gradient
                               : pass == Pass::weight_gradient ? plan::Planned::weight_gradient
                                                               : plan::Planned::forward;
  plan::steer({});
  calls.run(pass);
  Timings timings{layer, kernel, plan::last_decision(kernel).request, {}};
  std::vector<Candidate> candidates;
  for (const std::string& words : plan::offered_plans(kernel)) {
    plan::Steering steering;
    steering.wanted.at(static_cast<int>(kernel)) = words;
    plan::steer(steering);
    candidates.push_back({words, capture(calls, pass, stream)});
  }
  time_in_turn(candidates, stream);
  const auto cycles_per_ms = static_cast<float>(cuda::device_attribute(cudaDevAttrClockRate));
  for (Candidate& candidate : candidates) {
    std::ranges::sort(candidate.samples);
    const float median = candidate.samples[candidate.samples.size() / 2];
    timings.cycles[candidate.words] = median * cycles_per_ms / static_cast<float>(calls.count());
  }
  return timings;
}

void time_layers(std::chrono::seconds budget) {
  const auto deadline = std::chrono::steady_clock::now() + budget;
  Pools pools;
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  std::cout << timings_heading << '\n';
  for (int index = 0; std::chrono::steady_clock::now() < deadline; ++index) {
    const Layer layer = layer_at(index);
    const LayerCalls calls(layer, pools, stream);
    for (const Pass pass :
         {Pass::inference, Pass::training_forward, Pass::input_gradient, Pass::weight_gradient}) {
      if (pass == Pass::training_forward && layer.problem.norm == Norm::none) continue;
      write(std::cout, time_pass(index, calls, pass, stream));
    }
  }
}

}  // namespace
}  // namespace atrous::tuner

int main(int count, char** arguments) {
  const long seconds = count == 2 ? std::strtol(arguments[1], nullptr, 10) : 0;
  if (seconds <= 0) {
    std::cerr << "usage: atrous_time_plans SECONDS > TIMINGS\n";
    return 2;
  }
  try {
    atrous::tuner::time_layers(std::chrono::seconds(seconds));
  } catch (const atrous::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
