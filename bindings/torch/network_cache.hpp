// Graphs arrive as plain data on every call. Each thread remembers what it made of its last few.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "atrous/network.hpp"
#include "tensors.hpp"

namespace atrous::binding {

class KnownNetwork {
 public:
  /// A layer, and which of its optional parameters the caller passes.
  struct Signature {
    Layer layer;
    bool has_bias;
    bool has_gamma;
    bool has_beta;
  };

  /// Of a table from python/atrous/_network.py. It lasts until this thread's next call of `find`.
  static KnownNetwork& find(const Tensor& table);

  explicit KnownNetwork(std::span<const double> table);

  [[nodiscard]] const std::vector<std::int64_t>& input_channels() const { return input_channels_; }
  [[nodiscard]] const std::vector<Signature>& signatures() const { return signatures_; }
  [[nodiscard]] std::size_t parameter_count() const { return parameter_count_; }

  /// Empty if the lengths do not fit the graph.
  const std::optional<Schedule>& schedule(const NetworkShape& shape, Place place,
                                          const Context& context);

 private:
  struct Request {
    NetworkShape shape;
    Place place;
    Backend backend;
    std::size_t shared_memory_limit;

    bool operator==(const Request&) const = default;
  };

  Graph read_table();

  std::vector<double> table_;
  std::vector<std::int64_t> input_channels_;
  std::vector<Signature> signatures_;
  std::size_t parameter_count_ = 0;
  Network network_;
  std::optional<Request> last_request_;
  std::optional<Schedule> last_schedule_;
};

}  // namespace atrous::binding
