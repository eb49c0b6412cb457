// In a loop, PyTorch's allocator soon gives each call the addresses of an earlier one. A schedule's
// launches follow from its arguments alone, so such a call can be one launch of a CUDA graph.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <vector>

#include "atrous/training.hpp"

namespace atrous {

/// All that a call's launches depend on, beside its schedule.
class CallKey {
 public:
  CallKey(const NetworkArgs& args, const Context& context);
  CallKey(const TrainingArgs& args, const Context& context);
  CallKey(const TrainingArgs& args, const GradientArgs& gradients, const Context& context);

  bool operator==(const CallKey&) const = default;

 private:
  std::vector<std::int64_t> words_;
};

/// Those of one schedule, for one thread.
class Replays {
 public:
  using Launch = std::function<void(const Context&)>;
  /// Gives what stands for a call's launches without making them, or nothing if it is not worth it.
  using Recorder = std::function<Launch(const std::function<void()>& launch_all)>;

  /// Whether a call with this context may be replayed.
  static bool suit(const Context& context);

  Replays();
  explicit Replays(Recorder recorder) : recorder_(std::move(recorder)) {}

  /// Calls `launch_all`, or does what it did for the same key.
  void run(CallKey key, const Context& context, const std::function<void()>& launch_all);

 private:
  struct Call {
    CallKey key;
    std::int64_t sightings = 0;
    Launch replay{};
  };

  Recorder recorder_;
  std::list<Call> newest_first_;
  std::int64_t recordings_ = 0;
  std::int64_t replays_ = 0;
};

}  // namespace atrous
