#include "support/engine_case.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace atrous::test {
namespace {

Allocator counting_allocator(const std::shared_ptr<MemoryUse>& use) {
  return [use](std::size_t bytes) {
    use->peak = std::max(use->peak, use->bytes += bytes);
    const auto owner = std::make_shared<Workspace>(Context{}, bytes);
    return std::shared_ptr<void>(owner->context().workspace,
                                 [owner, use, bytes](void*) { use->bytes -= bytes; });
  };
}

}  // namespace

EngineCase::EngineCase(Graph case_graph, NetworkShape case_shape, const Context& context,
                       std::uint64_t seed)
    : NetworkCase(std::move(case_graph), std::move(case_shape), seed),
      engine(graph, weights(), {shape.type}, context, counting_allocator(memory)) {}

EngineCase EngineCase::draw(Random& random, const Context& context, int64_t batch) {
  SizedGraph drawn;
  do {
    drawn = random_graph(random, {.channels = 5, .length = 300, .has_all_nodes = true});
  } while (drawn.lengths.size() != 1);
  drawn.graph.outputs.resize(1);
  const DataType type = random.pick({DataType::f32, DataType::f32, DataType::f32, DataType::f16});
  return {drawn.graph,
          {batch, drawn.lengths, type},
          context,
          static_cast<std::uint64_t>(random.between(0, 1000))};
}

Tensor EngineCase::new_output(int64_t batch, int64_t output_length) const {
  return {shape.type, batch, engine.output_channels(), output_length, Gaps{1, 2, 3}};
}

double EngineCase::allowed_error() const {
  return std::sqrt(parameters.size() + 1) * tolerance(shape.type);
}

Values EngineCase::output_of(const Engine& other, const Context& context) {
  Tensor y = new_output(shape.batch, other.output_length(length()));
  other.run({shape.batch, length()}, inputs.front().signal(), y.signal(), context);
  EXPECT_TRUE(y.gaps_untouched());
  return y.values();
}

MutableSignal from_position(MutableSignal signal, DataType type, int64_t position) {
  signal.data = static_cast<std::byte*>(signal.data) + position * size_of(type);
  return signal;
}

}  // namespace atrous::test
