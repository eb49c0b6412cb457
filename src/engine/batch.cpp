#include "engine/batch.hpp"

#include <utility>

#include "graph/arena.hpp"

namespace atrous::engine {
namespace {

using graph::Plan;
using graph::View;
using Home = graph::Storage::Home;

std::size_t room_for(int64_t bytes) { return round_up(bytes, graph::Arena::alignment); }

Plan plan_reference(const Scan& scan, std::span<const Change> changes) {
  const Coverer& coverer = scan.coverer;
  const Geometry& geometry = coverer.geometry();
  TensorRanges needed = geometry.needed_for(coverer.outputs_of(changes), coverer.lengths());
  needed[geometry.input()] = {0, scan.shape.length};
  Plan plan = scan.frozen.plan_part(scan.reference_program, scan.shape,
                                    {coverer.lengths(), std::move(needed)}, scan.context);
  plan.storage[geometry.input()] = {.home = Home::input};
  plan.lay_out(scan.context, coverer.segments().joints);
  return plan;
}

Plan plan_batch(const Scan& scan, std::span<Change> changes, Patching patching) {
  const Coverer& coverer = scan.coverer;
  Cover cover = coverer.cover(changes, patching);
  for (Change& change : changes) {
    change.shift = cover.is_shifted ? coverer.shift_of(change, changes.back()) : 0;
  }
  Plan plan = scan.frozen.plan_part(
      scan.batch_program, {std::ssize(changes), scan.shape.length, scan.shape.allow_tf32},
      {std::move(cover.lengths), std::move(cover.computed), std::move(cover.held)}, scan.context);
  const int input = coverer.geometry().input();
  plan.storage[input] = {.home = Home::input, .first = plan.ranges.held(input).first};
  if (patching == Patching::on) plan.owners_operations = coverer.segments().patched;
  plan.lay_out(scan.context);
  return plan;
}

/// Patched layers need chains around them, which this batch's own cut may not have.
Plan plan_batch(const Scan& scan, std::span<Change> changes) {
  Plan plan = plan_batch(scan, changes, Patching::on);
  bool fits = true;
  for (const int index : plan.owners_operations) {
    const graph::Operation& operation = plan.program->operations[index];
    const auto check = [&](View view) {
      fits &= plan.storage[view.tensor].is_interleaved || plan.ranges.held(view.tensor).is_empty();
    };
    operation.for_each_operand(check);
    if (scan.coverer.segments().is_head(index)) {
      fits &= PatchedHead::has_room(plan.program->layer_of(operation),
                                    plan.ranges.needed(operation.x.tensor).size());
    } else {
      check({operation.result});
    }
  }
  return fits ? std::move(plan) : plan_batch(scan, changes, Patching::off);
}

int64_t input_row_stride(const Plan& plan) {
  return round_up(plan.ranges.held(plan.program->inputs.front()).size(), 32);
}

}  // namespace

Reference::Reference(const Scan& scan, std::span<const Change> changes)
    : scan_(&scan),
      plan_(plan_reference(scan, changes)),
      bytes_(room_for(static_cast<int64_t>(plan_.arena_bytes + plan_.scratch_bytes))),
      interleaved_(plan_.storage.size()) {
  for (const int operation : scan.coverer.segments().patched) {
    if (scan.coverer.segments().is_head(operation)) continue;
    plan_.program->operations[operation].for_each_operand([&](View view) {
      if (interleaved_[view.tensor] != 0) return;
      interleaved_[view.tensor] = bytes_;
      bytes_ +=
          room_for(plan_.ranges.held(view.tensor).size() * view.channels * int{sizeof(float)});
    });
  }
}

void Reference::run() {
  const Frozen& frozen = scan_->frozen;
  memory_ = frozen.allocate(bytes_);
  const auto packed = frozen.packed_for(plan_, scan_->context);
  const graph::Runner::Memory parts{memory_.get(), packed.get(), memory_.get() + plan_.arena_bytes};
  frozen.runner(plan_, {&scan_->x, 1}, {}, parts, scan_->context).run();

  for (int tensor = 0; tensor < std::ssize(interleaved_); ++tensor) {
    if (interleaved_[tensor] == 0) continue;
    Overlay copy = overlay_of(plan_.program->whole(tensor));
    copy.count = 1;
    copy.target = {memory_.get() + interleaved_[tensor]};
    copy.target_first = copy.patch_first = copy.reference_first;
    copy.target_length = copy.reference_length;
    copy.interleaved_width = copy.channels;
    frozen.kernels(scan_->context).overlay(copy, scan_->context);
  }
}

Overlay Reference::overlay_of(View view) const {
  const Range known =
      intersection(plan_.ranges.held(view.tensor), plan_.ranges.extent(view)).moved(-view.left);
  return {.type = plan_.shape.type,
          .channels = view.channels,
          .rate = scan_->coverer.geometry().rates[view.tensor],
          .reference = plan_.signal(view, known.first, {.inputs = {&scan_->x, 1}}, memory_.get()),
          .reference_first = known.first,
          .reference_length = known.size()};
}

PatchedRows Reference::rows_of(int tensor) const {
  const Range known = plan_.ranges.held(tensor);
  return {.reference = reinterpret_cast<const float*>(memory_.get() + interleaved_[tensor]),
          .reference_first = known.first,
          .reference_length = known.size(),
          .rate = scan_->coverer.geometry().rates[tensor]};
}

Batch::Batch(const Scan& scan, std::span<Change> changes)
    : scan_(&scan),
      changes_(changes),
      plan_(plan_batch(scan, changes)),
      input_bytes_(room_for(std::ssize(changes) * plan_.program->node_channels.front() *
                            input_row_stride(plan_) * size_of(plan_.shape.type))),
      table_bytes_(room_for(static_cast<int64_t>(changes.size_bytes()))) {}

class Batch::Run {
 public:
  Run(const Batch& batch, const Reference& reference, std::byte* memory)
      : scan_(*batch.scan_),
        plan_(batch.plan_),
        changes_(batch.changes_),
        reference_(reference),
        kernels_(scan_.frozen.kernels(scan_.context)),
        packed_(scan_.frozen.packed_for(plan_, scan_.context)),
        input_(Signal::dense(memory + plan_.arena_bytes, plan_.program->node_channels.front(),
                             input_row_stride(plan_))),
        table_(reinterpret_cast<Change*>(memory + plan_.arena_bytes + batch.input_bytes_)),
        runner_(scan_.frozen.runner(
            plan_, {&input_, 1}, {},
            {memory, packed_.get(), memory + batch.bytes() - plan_.scratch_bytes}, scan_.context)) {
  }

  void run() const {
    kernels_.upload_changes(changes_, table_, scan_.context);
    write_input();
    runner_.run([this](const graph::Launch& launch) {
      if (launch.is_owners) run_patched(launch.first);
      bool has_filled = false;
      for (int i = launch.first; i < launch.first + launch.count; ++i) {
        has_filled |= fill_halo(plan_.program->operations[i].result);
      }
      return has_filled;
    });
    write_output();
  }

 private:
  /// Onto all that the batch holds of the view's tensor.
  [[nodiscard]] Overlay overlay_of(View view, Range patch) const {
    const Range held = plan_.ranges.held(view.tensor);
    Overlay overlay = reference_.overlay_of(view);
    overlay.changes = table_;
    overlay.count = std::ssize(changes_);
    overlay.patch_first = patch.first - view.left;
    overlay.patch_length = patch.size();
    overlay.target = runner_.signal({view.tensor}, held.first);
    overlay.target_first = held.first;
    overlay.target_length = held.size();
    return overlay;
  }

  void write_input() const {
    Overlay input = overlay_of(plan_.program->whole(plan_.program->inputs.front()), {0, 1});
    input.kind = Overlay::Kind::input;
    input.patch = Signal::dense(scan_.given.values, input.channels, 1);
    if (input.target_length > 0) kernels_.overlay(input, scan_.context);
  }

  /// Returns false if it has none.
  [[nodiscard]] bool fill_halo(int tensor) const {
    const Range computed = plan_.ranges.needed(tensor);
    const Range held = plan_.ranges.held(tensor);
    if (held == computed) return false;
    Overlay halo = overlay_of(plan_.program->whole(tensor),
                              computed.is_empty() ? Range{held.first, held.first} : computed);
    if (plan_.storage[tensor].is_interleaved) {
      halo.interleaved_width = chain::interleaved_width(static_cast<int>(halo.channels));
    }
    kernels_.overlay(halo, scan_.context);
    return true;
  }

  void write_output() const {
    const View view = plan_.program->outputs.front();
    const int64_t window = scan_.given.window;
    Overlay output = overlay_of(view, plan_.ranges.held(view.tensor));
    output.kind = Overlay::Kind::output;
    output.patch = runner_.signal(view, output.patch_first);
    output.target = scan_.y;
    output.target_length = window > 0 ? window : length_of(view, scan_.coverer.lengths());
    kernels_.overlay(output, scan_.context);
  }

  /// Counts positions from the view's `first`.
  [[nodiscard]] PatchedRows rows_of(View view, int64_t first) const {
    const int64_t origin = view.left + first;
    const Range held = plan_.ranges.held(view.tensor);
    PatchedRows rows = reference_.rows_of(view.tensor);
    rows.reference_first -= origin;
    rows.patch = static_cast<const float*>(runner_.signal({view.tensor}, held.first).data);
    rows.patch_first = held.first - origin;
    rows.patch_length = held.size();
    rows.first = view.left - origin;
    rows.end = plan_.ranges.extent(view).end - origin;
    return rows;
  }

  [[nodiscard]] const LayerWeights& weights_of(const graph::Operation& operation) const {
    return scan_.frozen.weights_of(operation.layer.value_or(0));
  }

  void run_patched(int index) const {
    const Segments& segments = scan_.coverer.segments();
    const graph::Operation& operation = plan_.program->operations[index];
    if (plan_.ranges.needed(operation.result).is_empty()) return;
    if (segments.is_head(index))
      return kernels_.finish_patched_head(head_of(operation), scan_.context);
    PatchedLayer layer = layer_of(operation);
    if (segments.is_head(index + 1)) {
      const graph::Operation& head = plan_.program->operations[index + 1];
      layer.head = plan_.program->layer_of(head);
      layer.head_weight = weights_of(head).weight;
    }
    kernels_.run_patched_layer(layer, scan_.context);
  }

  [[nodiscard]] PatchedHead head_of(const graph::Operation& operation) const {
    const Range computed = plan_.ranges.needed(operation.result);
    const Range read = plan_.ranges.needed(operation.x.tensor);
    const Layer& layer = plan_.program->layer_of(operation);
    const MutableSignal x = runner_.signal(operation.x, read.first);
    return {.layer = layer,
            .bias = weights_of(operation).bias,
            .count = std::ssize(changes_),
            .x = static_cast<const float*>(x.data),
            .x_stride = x.batch_stride,
            .x_length = read.size(),
            .first = computed.first - layer.pad_left - read.first,
            .type = plan_.shape.type,
            .result = runner_.signal({operation.result}, computed.first),
            .length = computed.size()};
  }

  [[nodiscard]] PatchedLayer layer_of(const graph::Operation& operation) const {
    const Range computed = plan_.ranges.needed(operation.result);
    const Layer& layer = plan_.program->layer_of(operation);
    const LayerWeights& weights = weights_of(operation);
    const int64_t held_first = plan_.ranges.held(operation.result).first;
    const MutableSignal result = runner_.signal({operation.result}, held_first);
    return {
        .layer = layer,
        .weight = weights.weight,
        .bias = weights.bias,
        .changes = table_,
        .count = std::ssize(changes_),
        .length = computed.size(),
        .x = rows_of(operation.x, computed.first - layer.pad_left),
        .residual = operation.addend ? rows_of(*operation.addend, computed.first) : PatchedRows{},
        .result =
            static_cast<float*>(result.data) + (computed.first - held_first) * layer.out_channels,
        .result_stride = result.batch_stride};
  }

  const Scan& scan_;
  const Plan& plan_;
  std::span<const Change> changes_;
  const Reference& reference_;
  const EngineKernels& kernels_;
  std::shared_ptr<std::byte> packed_;
  Signal input_;
  Change* table_;
  graph::Runner runner_;
};

void Batch::run(const Reference& reference, std::byte* memory) const {
  Run(*this, reference, memory).run();
}

}  // namespace atrous::engine
