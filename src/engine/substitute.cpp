#include "engine/substitute.hpp"

#include <optional>
#include <unordered_map>
#include <utility>

#include "engine/batch.hpp"
#include "graph/refuse.hpp"

namespace atrous::engine {
namespace {

using graph::refuse;

/// Chains are formed for batches of at most this size, which fills a GPU.
constexpr int64_t typical_batch = 512;
/// Kernels count their tiles in 32 bits.
constexpr std::size_t largest_batch = 1 << 14;

void check(const Engine::Shape& shape, Signal x, const Engine::Changes& changes, MutableSignal y) {
  if (shape.batch != 1) refuse("changes are made to one sample, but the batch is ", shape.batch);
  if (changes.window < 0 || changes.window > graph::max_length) {
    refuse("the window must be 0 to ", graph::max_length, ", but is ", changes.window);
  }
  for (std::size_t i = 0; i < changes.positions.size(); ++i) {
    if (const int64_t position = changes.positions[i]; position < 0 || position >= shape.length) {
      refuse("change ", i, " is at position ", position, ", but x has length ", shape.length);
    }
  }
  const bool is_missing = x.data == nullptr || y.data == nullptr || changes.values == nullptr;
  if (is_missing && !changes.positions.empty()) refuse("x, y and the values must all be given");
}

/// In the order of their positions, and so of their windows.
std::vector<Change> list_changes(const Geometry& geometry, const Engine::Changes& given) {
  const int64_t period = geometry.period > 0 ? geometry.period : graph::max_length;
  const int64_t rate = geometry.rates[geometry.output().tensor];
  std::unordered_map<int64_t, int64_t> middles;
  std::vector<Change> changes;
  changes.reserve(given.positions.size());
  for (const int64_t position : given.positions) {
    Change& change = changes.emplace_back(Change{std::ssize(changes), position});
    if (given.window == 0) continue;
    const auto [known, is_new] = middles.try_emplace(position % period);
    if (is_new) known->second = middle_of_reach(geometry.program->graph, position % period);
    change.window = known->second + position / period * rate - given.window / 2;
  }
  std::ranges::sort(changes, {},
                    [](const Change& one) { return std::pair(one.position, one.index); });
  return changes;
}

/// A reference gets what one change needs, and half of the other memory.
bool takes_too_much(const Scan& scan, const Reference& reference, const Change& first) {
  const std::size_t half = scan.given.memory / 2;
  if (reference.bytes() <= half) return false;
  const std::size_t least = Reference(scan, {&first, 1}).bytes();
  return reference.bytes() > std::max(least, least / 2 + half);
}

/// Runs the changes that one reference covers, in batches.
void run_region(const Scan& scan, Reference& reference, std::span<Change> region) {
  const std::size_t budget = scan.given.memory - std::min(scan.given.memory, reference.bytes());
  std::shared_ptr<std::byte> memory;
  std::size_t memory_bytes = 0;
  for (std::size_t limit = largest_batch; !region.empty();) {
    std::size_t count = scan.coverer.best_count(region.first(std::min(limit, region.size())));
    Batch batch(scan, region.first(count));
    const auto fitting = [&](std::size_t most) {
      return std::clamp<std::size_t>(budget / ceil_div(batch.bytes(), count), 1, most);
    };
    while (batch.bytes() > budget && count > 1) {
      count = fitting(count - 1);
      batch = Batch(scan, region.first(count));
    }
    if (batch.bytes() > budget) {
      refuse("the memory is ", scan.given.memory, " bytes, but the change at position ",
             region.front().position, " needs ", reference.bytes() + batch.bytes());
    }
    limit = fitting(largest_batch);

    if (memory_bytes == 0) reference.run();
    if (batch.bytes() > memory_bytes) {
      memory = nullptr;
      memory_bytes = std::min(budget, batch.bytes() + batch.bytes() / 4);
      memory = scan.frozen.allocate(memory_bytes);
    }
    batch.run(reference, memory.get());
    region = region.subspan(count);
  }
}

void run_regions(const Scan& scan, std::span<Change> changes) {
  while (!changes.empty()) {
    std::span<Change> region = changes;
    Reference reference(scan, region);
    while (takes_too_much(scan, reference, region.front())) {
      region = region.first(region.size() / 2);
      reference = Reference(scan, region);
    }
    run_region(scan, reference, region);
    changes = changes.subspan(region.size());
  }
}

}  // namespace

void substitute(const Frozen& frozen, const Engine::Shape& shape, Signal x,
                const Engine::Changes& changes, MutableSignal y, const Context& context) {
  const graph::Program& program = *frozen.program;
  const Lengths of_nodes =
      graph::measure_lengths(program.graph.nodes, program.node_channels, {&shape.length, 1});
  check(shape, x, changes, y);
  if (changes.positions.empty()) return;
  std::optional<Geometry> stretched;
  if (graph::stretches(program.graph, of_nodes)) stretched.emplace(program.graph, of_nodes);
  const Geometry& geometry = stretched ? *stretched : frozen.geometry;
  std::vector<Change> sorted = list_changes(geometry, changes);

  Coverer coverer(geometry, geometry.lengths_for(shape.length), changes.window, context.device);
  const ChainKernels* const chains = frozen.network_kernels(context).chains(context);
  if (chains != nullptr && (shape.allow_tf32 || frozen.type() != DataType::f32)) {
    const NetworkShape batch{std::min(std::ssize(sorted), typical_batch), {}, frozen.type()};
    coverer.form_chains(sorted[sorted.size() / 2], batch, chains->machine(context));
  }
  const auto of_batches = std::make_shared<graph::Program>(coverer.segments().cut(geometry));
  const auto of_reference = std::make_shared<graph::Program>(*of_batches);
  for (const int joint : coverer.segments().joints) {
    of_reference->last_readers[joint] = geometry.operations();
  }
  run_regions({frozen, coverer, of_batches, of_reference, shape, x, changes, y, context}, sorted);
}

}  // namespace atrous::engine
