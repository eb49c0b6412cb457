#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "atrous/context.hpp"
#include "atrous/graph.hpp"
#include "atrous/layer.hpp"
#include "atrous/views.hpp"

// Inference through a whole graph of layers, in one call.
namespace atrous {

struct NetworkShape {
  std::int64_t batch = 0;
  std::vector<std::int64_t> lengths{};  ///< Of each input.
  DataType type = DataType::f32;        ///< Of the inputs and outputs.
  bool allow_tf32 = true;               ///< Lets a GPU round f32 operands to a 10-bit mantissa.

  bool operator==(const NetworkShape&) const = default;
};

/// All pointers are on the context's device. Outputs overlap neither inputs nor each other.
struct NetworkArgs {
  std::span<const Signal> inputs{};
  /// Of each node that has weights. They are read anew on every call.
  std::span<const LayerWeights> weights{};
  std::span<const MutableSignal> outputs{};
};

namespace graph {
struct Program;
struct Plan;
}  // namespace graph

/// A network's launches for one shape and back end. It never changes, and is cheap to copy.
class Schedule {
 public:
  struct OutputShape {
    std::int64_t channels;
    std::int64_t length;
  };
  /// The layers of one launch.
  struct Stage {
    std::vector<int> layers;
    bool is_chain;  ///< Their activations stay on the chip.
  };

  [[nodiscard]] std::vector<OutputShape> output_shapes() const;
  [[nodiscard]] std::size_t workspace_bytes() const;
  /// In the order of their launches. Layers that no output needs are in none, and a strided or
  /// transposed one can be in two.
  [[nodiscard]] std::vector<Stage> stages() const;

  /// The context has the device, back end and shared-memory limit that it had in `schedule`.
  void run(const NetworkArgs& args, const Context& context) const;

 private:
  friend class Network;
  explicit Schedule(std::shared_ptr<const graph::Plan> plan);

  std::shared_ptr<const graph::Plan> plan_;
};

/// A checked graph. It holds no weights and no device memory, never changes, and is cheap to copy.
class Network {
 public:
  explicit Network(const Graph& graph);

  /// Throws if the lengths do not fit the graph. The context's workspace is ignored.
  [[nodiscard]] Schedule schedule(const NetworkShape& shape, const Context& context) const;

 private:
  std::shared_ptr<const graph::Program> program_;
};

}  // namespace atrous
