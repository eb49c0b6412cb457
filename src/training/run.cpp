#include "training/run.hpp"

#include "backends.hpp"

namespace atrous::training {
namespace {

using Home = Storage::Home;

/// Gives a rehearsal pointers that are not null. Nothing follows them.
std::byte* imagined_workspace() {
  alignas(workspace_alignment) static std::byte start;
  return &start;
}

}  // namespace

Run::Run(const Plan& own_plan, const TrainingArgs& own_args, const Context& own_context,
         std::optional<Rehearsal> rehearsed)
    : plan(own_plan),
      program(*plan.program),
      args(own_args),
      context(own_context),
      weights(program, args.network.weights, plan.shape.type, note<std::byte>(0),
              plan.source_reading),
      kernels(selected_kernels(context)),
      passes(pass_kernels(plan.backend)),
      jobs(job_runner(plan.backend)),
      is_real_(rehearsed.has_value()),
      rehearsal_(std::move(rehearsed).value_or(Rehearsal{})),
      inner_(context),
      workspace_(is_real_ ? static_cast<std::byte*>(context.workspace) : imagined_workspace()),
      tensors_(plan.storage.size()) {
  for (std::size_t i = 0; i < program.inputs.size(); ++i) {
    const auto [data, batch_stride, channel_stride] = args.network.inputs[i];
    tensors_[program.inputs[i]].buffer = {{const_cast<void*>(data), batch_stride, channel_stride}};
  }
  for (const Operation& operation : program.operations) {
    const Storage& storage = plan.storage[operation.result];
    auto& [buffer, first, sums, parts] = tensors_[operation.result];
    first = plan.ranges.needed(operation.result).first;
    if (storage.home == Home::output) buffer.signal = args.network.outputs[storage.index];
    if (storage.home == Home::saved) {
      buffer.signal = laid_out(args.saved[storage.index], plan.extent_of(operation));
    }
  }
}

void Run::pack_weights() {
  if (is_real_) rehearsal_.packer.pack(workspace_ + rehearsal_.arena_bytes, context);
}

MeasuredSums Run::measure(int tensor, int64_t channels, int parts) {
  if (parts == 0) return {};
  tensors_[tensor].sums = take_bytes(sizeof(MomentSums) * channels * parts);
  tensors_[tensor].parts = parts;
  return sums_of(program.whole(tensor));
}

MeasuredSums Run::sums_of(View view) const {
  if (!program.is_whole(view)) return {};
  return {static_cast<MomentSums*>(tensors_[view.tensor].sums.get()), tensors_[view.tensor].parts};
}

void Run::recycle(int tensor) {
  const Storage& storage = plan.storage[tensor];
  if (storage.home != Home::saved) return;
  spare_blocks_.emplace(plan.saved_bytes[storage.index], args.saved[storage.index]);
}

Block Run::take_bytes(std::size_t bytes) {
  if (const auto spare = spare_blocks_.lower_bound(bytes); spare != spare_blocks_.end()) {
    const auto entry = *spare;
    spare_blocks_.erase(spare);
    return {entry.second, [this, entry](void* /*data*/) { spare_blocks_.insert(entry); }};
  }
  const std::size_t offset = arena_.take(bytes);
  return {workspace_ + offset, [this, offset](void* /*data*/) { arena_.release(offset); }};
}

Buffer Run::take(const Extent& extent) {
  Block block = take_bytes(bytes_of(extent));
  return {laid_out(block.get(), extent), std::move(block)};
}

void Run::house(const Operation& operation) {
  if (plan.storage[operation.result].home != Home::workspace) return;
  tensors_[operation.result].buffer = take(plan.extent_of(operation));
}

MutableSignal Run::moved(MutableSignal signal, int64_t channels, int64_t positions) const {
  const int64_t elements = channels * signal.channel_stride + positions;
  signal.data = static_cast<std::byte*>(signal.data) + elements * size_of(plan.shape.type);
  return signal;
}

MutableSignal Run::signal(View view, int64_t first) const {
  const Tensor& tensor = tensors_[view.tensor];
  return moved(tensor.buffer.signal, view.first_channel, view.left + first - tensor.first);
}

MutableSignal Run::result_of(const Operation& operation) const {
  return tensors_[operation.result].buffer.signal;
}

Signal Run::operand_of(const Operation& operation, View view) const {
  return signal(view, plan.length_of(view) == 1 ? 0 : tensors_[operation.result].first);
}

pass::Step Run::combination(const Operation& operation) const {
  pass::Step step = step_of(operation).settings;
  const View operand = step_of(operation).operand.value_or(View{});
  step.operand = operand_of(operation, operand);
  if (operand.channels == 1) step.operand.channel_stride = 0;
  return step;
}

void Run::launch(const RowJob& job) {
  if (is_real_) jobs.run(job, context);
}
void Run::launch(const ItemJob& job) {
  if (is_real_) jobs.run(job, context);
}
void Run::launch(const pass::Map& map) {
  if (is_real_) passes.map(map, context);
}
void Run::launch(const pass::Filter& filter) {
  if (is_real_) passes.filter(filter, context);
}

}  // namespace atrous::training
