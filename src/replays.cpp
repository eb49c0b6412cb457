#include "replays.hpp"

#include <algorithm>
#include <bit>

#include "cuda/launch_graph.hpp"
#include "plan/steering.hpp"

namespace atrous {
namespace {

constexpr std::size_t remembered_calls = 16;
constexpr int recorded_sighting = 3;
/// Recording takes as long as a few calls, which is lost if the addresses do not come back. So all
/// but the first recordings must be earned.
constexpr int free_recordings = 8;
constexpr int replays_per_recording = 8;

/// Takes each struct apart, so that a new field fails to compile until it is listed here.
class KeyWriter {
 public:
  explicit KeyWriter(std::vector<std::int64_t>& words) : words_(words) {}

  template <class... Parts>
  void write(const Parts&... parts) {
    (add(parts), ...);
  }

 private:
  void add(std::int64_t word) { words_.push_back(word); }
  void add(const void* pointer) { add(reinterpret_cast<std::intptr_t>(pointer)); }
  template <class Item>
  void add(std::span<const Item> items) {
    add(std::ssize(items));
    for (const Item& item : items) add(item);
  }
  template <class Void>
  void add(const BasicSignal<Void>& signal) {
    const auto& [data, batch_stride, channel_stride] = signal;
    write(data, batch_stride, channel_stride);
  }
  template <class Void>
  void add(const BasicArray<Void>& array) {
    const auto& [data, type] = array;
    write(data, static_cast<std::int64_t>(type));
  }
  void add(const LayerWeights& weights) {
    const auto& [weight, bias, gamma, beta, mean, var] = weights;
    write(weight, bias, gamma, beta, mean, var);
  }
  void add(const LayerGradients& gradients) {
    const auto& [weight, bias, gamma, beta] = gradients;
    write(weight, bias, gamma, beta);
  }
  void add(const NormUpdate& update) {
    const auto& [mean, var, batches_tracked, momentum] = update;
    write(mean, var, batches_tracked, momentum.has_value(),
          std::bit_cast<std::int64_t>(momentum.value_or(0)));
  }
  void add(const MaskDraw& draw) {
    const auto& [input, seed, first_counter, streams, deals_eight, first_dropped] = draw;
    for (const auto word : {std::uint64_t{input}, seed, first_counter}) {
      add(static_cast<std::int64_t>(word));
    }
    write(streams, deals_eight, first_dropped);
  }
  void add(const NetworkArgs& args) {
    const auto& [inputs, weights, outputs] = args;
    write(inputs, weights, outputs);
  }
  void add(const TrainingArgs& args) {
    const auto& [network, saved, updates, draws] = args;
    write(network, saved, updates, draws);
  }
  void add(const GradientArgs& gradients) {
    const auto& [outputs, inputs, weights, uses_up_saved] = gradients;
    write(outputs, inputs, weights, uses_up_saved);
  }

  std::vector<std::int64_t>& words_;
};

Replays::Launch record_on_gpu([[maybe_unused]] const std::function<void()>& launch_all) {
#ifdef ATROUS_CUDA_VERSION
  constexpr int least_launches = 12;  // A graph takes the GPU longer to start.
  return cuda::record_launches(launch_all, least_launches);
#else
  return {};
#endif
}

}  // namespace

CallKey::CallKey(const NetworkArgs& args, const Context& context) {
  KeyWriter(words_).write(context.workspace, args);
}
CallKey::CallKey(const TrainingArgs& args, const Context& context) {
  KeyWriter(words_).write(context.workspace, args);
}
CallKey::CallKey(const TrainingArgs& args, const GradientArgs& gradients, const Context& context) {
  KeyWriter(words_).write(context.workspace, args, gradients);
}

bool Replays::suit([[maybe_unused]] const Context& context) {
#ifdef ATROUS_CUDA_VERSION
  return context.device == Device::cuda && !plan::is_steering() && !cuda::is_capturing(context);
#else
  return false;
#endif
}

Replays::Replays() : Replays(record_on_gpu) {}

void Replays::run(CallKey key, const Context& context, const std::function<void()>& launch_all) {
  if (const auto known = std::ranges::find(newest_first_, key, &Call::key);
      known != newest_first_.end()) {
    newest_first_.splice(newest_first_.begin(), newest_first_, known);
  } else {
    newest_first_.push_front({std::move(key)});
    if (newest_first_.size() > remembered_calls) newest_first_.pop_back();
  }
  Call& call = newest_first_.front();
  const bool is_earned = recordings_ < free_recordings + replays_ / replays_per_recording;
  if (!call.replay && is_earned && ++call.sightings == recorded_sighting) {
    ++recordings_;
    call.replay = recorder_(launch_all);
  }
  if (!call.replay) return launch_all();
  ++replays_;
  call.replay(context);
}

}  // namespace atrous
