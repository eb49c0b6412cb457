#include "engine/substitute.hpp"

#include <optional>
#include <unordered_map>
#include <utility>

#include "engine/cover.hpp"
#include "graph/arena.hpp"
#include "graph/refuse.hpp"

namespace atrous::engine {
namespace {

using graph::Plan;
using graph::refuse;
using graph::Runner;
using Program = std::shared_ptr<const graph::Program>;

/// Chains are formed for batches of at most this size, which fills a GPU.
constexpr int64_t typical_batch = 256;
/// Kernels count their tiles in 32 bits.
constexpr std::size_t largest_batch = 1 << 14;
constexpr std::size_t alignment = graph::Arena::alignment;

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

/// A laid-out plan, with the input rows and the table of changes that a batch has beside it.
struct Pass {
  Plan plan;
  std::size_t input_bytes = 0;
  std::size_t table_bytes = 0;

  [[nodiscard]] std::size_t bytes() const {
    return plan.arena_bytes + input_bytes + table_bytes + plan.scratch_bytes;
  }
};

class Substitution {
 public:
  Substitution(const Frozen& frozen, const Geometry& geometry, const Engine::Shape& shape, Signal x,
               const Engine::Changes& given, MutableSignal y, const Context& context)
      : frozen_(frozen),
        geometry_(geometry),
        shape_(shape),
        x_(x),
        given_(given),
        y_(y),
        context_(context),
        kernels_(frozen.kernels(context)),
        lengths_(geometry.lengths_for(shape.length)),
        changes_(list_changes(geometry, given)),
        coverer_(geometry, lengths_, given.window, context.device) {
    const ChainKernels* const chains = frozen.network_kernels(context).chains(context);
    if (chains != nullptr && (shape.allow_tf32 || frozen.type() != DataType::f32)) {
      const NetworkShape batch{std::min(std::ssize(changes_), typical_batch), {}, frozen.type()};
      coverer_.form_chains(changes_[changes_.size() / 2], batch, chains->machine(context));
    }
    graph::Program program = coverer_.cut_program();
    batch_program_ = std::make_shared<graph::Program>(program);
    for (const int joint : coverer_.joints()) program.last_readers[joint] = geometry.operations();
    reference_program_ = std::make_shared<graph::Program>(std::move(program));
  }

  void run() {
    for (std::span<Change> rest = changes_; !rest.empty();) {
      std::span<Change> region = rest;
      Pass reference = plan_reference(region);
      while (takes_too_much(reference, region.front())) {
        region = region.first(region.size() / 2);
        reference = plan_reference(region);
      }
      run_region(reference, region);
      rest = rest.subspan(region.size());
    }
  }

 private:
  /// A reference gets what one change needs, and half of the other memory.
  [[nodiscard]] bool takes_too_much(const Pass& reference, const Change& first) const {
    if (reference.bytes() <= given_.memory / 2) return false;
    const std::size_t least = plan_reference({&first, 1}).bytes();
    return reference.bytes() > std::max(least, least / 2 + given_.memory / 2);
  }

  [[nodiscard]] Pass plan_reference(std::span<const Change> region) const {
    TensorRanges needed = geometry_.needed_for(coverer_.outputs_of(region), lengths_);
    needed[geometry_.input()] = {0, shape_.length};
    Plan plan =
        frozen_.plan_part(reference_program_, shape_, {lengths_, std::move(needed)}, context_);
    plan.storage[geometry_.input()] = {.home = graph::Storage::Home::input};
    plan.lay_out(context_, coverer_.joints());
    return {std::move(plan)};
  }

  /// Also gives the changes their shifts.
  [[nodiscard]] Pass plan_batch(std::span<Change> batch) const {
    Cover cover = coverer_.cover(batch);
    for (Change& change : batch) {
      change.shift = cover.is_shifted ? coverer_.shift_of(change, batch.back()) : 0;
    }
    const Range input = cover.held[geometry_.input()];
    Plan plan = frozen_.plan_part(
        batch_program_, {std::ssize(batch), shape_.length, shape_.allow_tf32},
        {std::move(cover.lengths), std::move(cover.computed), std::move(cover.held)}, context_);
    plan.storage[geometry_.input()] = {.home = graph::Storage::Home::input, .first = input.first};
    plan.lay_out(context_);
    const std::size_t rows = batch.size() * input_channels() * row_stride(input);
    return {std::move(plan), round_up(rows * size_of(frozen_.type()), alignment),
            round_up(batch.size_bytes(), alignment)};
  }

  void run_region(const Pass& reference, std::span<Change> region) {
    const std::size_t budget = given_.memory - std::min(given_.memory, reference.bytes());
    std::shared_ptr<std::byte> kept;
    std::shared_ptr<std::byte> memory;
    std::size_t memory_bytes = 0;
    for (std::size_t limit = largest_batch, done = 0; done < region.size();) {
      std::size_t count =
          coverer_.best_count(region.subspan(done, std::min(limit, region.size() - done)));
      Pass batch = plan_batch(region.subspan(done, count));
      while (batch.bytes() > budget && count > 1) {
        count = std::clamp<std::size_t>(budget / ceil_div(batch.bytes(), count), 1, count - 1);
        batch = plan_batch(region.subspan(done, count));
      }
      if (batch.bytes() > budget) {
        refuse("the memory is ", given_.memory, " bytes, but the change at position ",
               region[done].position, " needs ", reference.bytes() + batch.bytes());
      }
      limit = std::clamp<std::size_t>(budget / ceil_div(batch.bytes(), count), 1, largest_batch);

      if (done == 0) kept = run_reference(reference);
      if (batch.bytes() > memory_bytes) {
        memory = nullptr;
        memory_bytes = std::min(budget, batch.bytes() + batch.bytes() / 4);
        memory = frozen_.allocate(memory_bytes);
      }
      run_batch(batch, memory.get(), region.subspan(done, count), reference.plan, kept.get());
      done += count;
    }
  }

  [[nodiscard]] std::shared_ptr<std::byte> run_reference(const Pass& reference) const {
    const Plan& plan = reference.plan;
    std::shared_ptr<std::byte> memory = frozen_.allocate(reference.bytes());
    const auto packed = frozen_.packed_for(plan, context_);
    const Runner::Memory parts{memory.get(), packed.get(), memory.get() + plan.arena_bytes};
    frozen_.runner(plan, {&x_, 1}, {}, parts, context_).run();
    return memory;
  }

  void run_batch(const Pass& batch, std::byte* memory, std::span<const Change> changes,
                 const Plan& reference, std::byte* kept) const {
    const Plan& plan = batch.plan;
    std::byte* const rows = memory + plan.arena_bytes;
    auto* const table = reinterpret_cast<Change*>(rows + batch.input_bytes);
    const auto packed = frozen_.packed_for(plan, context_);
    const Signal input =
        Signal::dense(rows, input_channels(), row_stride(plan.ranges.held(geometry_.input())));
    const Runner runner = frozen_.runner(
        plan, {&input, 1}, {}, {memory, packed.get(), rows + batch.input_bytes + batch.table_bytes},
        context_);

    // As for a halo. The patch is the view's part that the batch has, or will have.
    const auto overlay_of = [&](graph::View view, Range patch) {
      const Range known =
          intersection(reference.ranges.held(view.tensor), reference.ranges.extent(view))
              .moved(-view.left);
      const Range held = plan.ranges.held(view.tensor);
      return Overlay{.type = frozen_.type(),
                     .channels = view.channels,
                     .rate = geometry_.rates[view.tensor],
                     .changes = table,
                     .count = std::ssize(changes),
                     .reference = reference.signal(view, known.first, {.inputs = {&x_, 1}}, kept),
                     .reference_first = known.first,
                     .reference_length = known.size(),
                     .patch_first = patch.first - view.left,
                     .patch_length = patch.size(),
                     .target = runner.signal({view.tensor}, held.first),
                     .target_first = held.first,
                     .target_length = held.size()};
    };
    const auto whole = [&](int tensor) {
      return graph::View{.tensor = tensor, .channels = plan.program->channels[tensor]};
    };
    const auto fill_halos = [&](const graph::Launch& launch) {
      bool has_filled = false;
      for (int i = launch.first; i < launch.first + launch.count; ++i) {
        const int result = geometry_.result_of(i);
        if (plan.ranges.held(result) == plan.ranges.needed(result)) continue;
        const Range computed = plan.ranges.needed(result);
        const int64_t first = plan.ranges.held(result).first;
        Overlay halo =
            overlay_of(whole(result), computed.is_empty() ? Range{first, first} : computed);
        if (plan.storage[result].is_interleaved) {
          halo.interleaved_width = chain::interleaved_width(static_cast<int>(halo.channels));
        }
        kernels_.overlay(halo, context_);
        has_filled = true;
      }
      return has_filled;
    };

    kernels_.upload_changes(changes, table, context_);
    Overlay first = overlay_of(whole(geometry_.input()), {0, 1});
    first.kind = Overlay::Kind::input;
    first.patch = Signal::dense(given_.values, input_channels(), 1);
    if (first.target_length > 0) kernels_.overlay(first, context_);

    runner.run(std::cref(fill_halos));

    const graph::View output = geometry_.output();
    const Range patch = plan.ranges.held(output.tensor);
    Overlay last = overlay_of(output, patch);
    last.kind = Overlay::Kind::output;
    last.patch = runner.signal(output, last.patch_first);
    last.target = y_;
    last.target_length = given_.window > 0 ? given_.window : length_of(output, lengths_);
    kernels_.overlay(last, context_);
  }

  [[nodiscard]] int64_t input_channels() const {
    return geometry_.program->channels[geometry_.input()];
  }
  [[nodiscard]] static int64_t row_stride(Range positions) {
    return round_up(positions.size(), 32);
  }

  const Frozen& frozen_;
  const Geometry& geometry_;
  const Engine::Shape& shape_;
  Signal x_;
  const Engine::Changes& given_;
  MutableSignal y_;
  const Context& context_;
  const EngineKernels& kernels_;
  Lengths lengths_;
  std::vector<Change> changes_;
  Coverer coverer_;
  Program batch_program_;
  Program reference_program_;  // It keeps the joints to the end.
};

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
  Substitution(frozen, stretched ? *stretched : frozen.geometry, shape, x, changes, y, context)
      .run();
}

}  // namespace atrous::engine
