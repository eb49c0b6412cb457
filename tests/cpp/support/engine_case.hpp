#pragma once

#include "atrous/engine.hpp"
#include "support/network_case.hpp"

namespace atrous::test {

/// The bytes that an engine has from its allocator, which fills them with NaNs.
struct MemoryUse {
  std::size_t bytes = 0;
  std::size_t peak = 0;
};

/// A network of one input and one output, with random weights, and its engine.
struct EngineCase : NetworkCase {
  EngineCase(Graph graph, NetworkShape shape, const Context& context, std::uint64_t seed = 0);
  /// With every kind of node.
  static EngineCase draw(Random& random, const Context& context, int64_t batch);

  [[nodiscard]] int64_t length() const { return shape.lengths.front(); }
  [[nodiscard]] Tensor new_output(int64_t batch, int64_t output_length) const;
  [[nodiscard]] Values expected() const { return oracle()[graph.outputs.front()]; }
  [[nodiscard]] double allowed_error() const;
  /// The engine's output for the input.
  [[nodiscard]] Values output_of(const Engine& other, const Context& context);

  std::shared_ptr<MemoryUse> memory = std::make_shared<MemoryUse>();
  Engine engine;
};

MutableSignal from_position(MutableSignal signal, DataType type, int64_t position);

}  // namespace atrous::test
