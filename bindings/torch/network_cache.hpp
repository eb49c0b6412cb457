// Graphs arrive as plain data on every call. Each thread remembers what it made of its last few.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "atrous/training.hpp"
#include "graph/nodes.hpp"
#include "plan/recent.hpp"
#include "replays.hpp"
#include "tensors.hpp"

namespace atrous::binding {

/// What a schedule depends on.
struct Request {
  NetworkShape shape;
  Place place;
  Backend backend{};
  std::size_t shared_memory_limit = 0;
  int steered_multiprocessors = 0;

  static Request of(const NetworkShape& shape, Place place, const Context& context);
  bool operator==(const Request&) const = default;
};

/// A schedule, and the calls that it has run.
template <class AnySchedule>
struct Scheduled {
  AnySchedule schedule;
  std::shared_ptr<Replays> replays;

  /// `launch_all` must depend on nothing but the context and these arguments.
  template <class... Args>
  void run(const Context& context, const std::function<void()>& launch_all,
           const Args&... args) const {
    if (!Replays::suit(context)) return launch_all();
    replays->run(CallKey(args..., context), context, launch_all);
  }
};

class KnownNetwork {
 public:
  /// The parameters that the caller passes for a node that has weights.
  struct Signature {
    std::vector<graph::Parameter> parameters;
    bool is_layer;
    bool has_batch_norm;
    std::int64_t batch_channels;  ///< Of a norm with batch statistics, or else 0.
  };

  /// Of a table from python/atrous/_network.py. It lasts until this thread's next call of `find`.
  static KnownNetwork& find(const Tensor& table);

  explicit KnownNetwork(std::span<const double> table);

  [[nodiscard]] const Graph& graph() const { return graph_; }
  [[nodiscard]] const std::vector<std::int64_t>& input_channels() const { return input_channels_; }
  [[nodiscard]] const std::vector<Signature>& signatures() const { return signatures_; }
  [[nodiscard]] std::size_t parameter_count() const { return parameter_count_; }

  /// Empty if the lengths do not fit the graph.
  std::optional<Scheduled<Schedule>> schedule(const NetworkShape& shape, Place place,
                                              const Context& context);

  /// Likewise.
  std::optional<Scheduled<TrainingSchedule>> schedule(const NetworkShape& shape,
                                                      const TrainingGoals& goals, Place place,
                                                      const Context& context);

 private:
  std::vector<double> table_;
  std::vector<std::int64_t> input_channels_;
  std::vector<Signature> signatures_;
  std::size_t parameter_count_ = 0;
  Graph graph_;
  std::optional<Network> network_;  // Made for inference, which a graph may never see.
  std::optional<TrainingNetwork> training_;
  plan::Recent<Request, std::optional<Scheduled<Schedule>>, 4> schedules_;
  plan::Recent<std::pair<Request, TrainingGoals>, std::optional<Scheduled<TrainingSchedule>>, 4>
      training_schedules_;
};

}  // namespace atrous::binding
