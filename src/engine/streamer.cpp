#include "engine/streamer.hpp"

#include <utility>

#include "graph/arena.hpp"
#include "graph/refuse.hpp"

namespace atrous::engine {
namespace {

using graph::refuse;
using graph::Storage;

/// Buffers start at multiples of this, so that a result and its residual are aligned alike.
constexpr int64_t aligned_positions = 8;
constexpr int64_t line_bytes = 64;
/// Longer steps gain little: they fill a GPU, or leave a CPU's caches.
constexpr double most_step_bytes_on_cpu = 0x1p26;
constexpr double most_step_bytes_on_gpu = 0x1p30;
constexpr double most_bytes = 0x1p56;

constexpr int64_t aligned(int64_t position) { return position - position % aligned_positions; }

}  // namespace

Streamer::Streamer(std::shared_ptr<const Frozen> frozen, const Engine::Shape& shape,
                   const Context& context)
    : frozen_(std::move(frozen)),
      geometry_(frozen_->geometry),
      progress_(geometry_),
      plan_(frozen_->plan_part(geometry_.program, shape,
                               {progress_.lengths(), TensorRanges(geometry_.rates.size())},
                               context)),
      signals_{geometry_.input()},
      done_(progress_.starts()),
      targets_(done_),
      kept_(done_) {
  if (shape.batch < 1) refuse("a stream's batch must be at least 1, but is ", shape.batch);
  double period_bytes = 0;
  for (int i = 0; i < geometry_.operations(); ++i) {
    if (!geometry_.gives_table(i)) signals_.push_back(geometry_.result_of(i));
  }
  for (const int tensor : signals_) {
    period_bytes += static_cast<double>(geometry_.rates[tensor] * plan_.program->channels[tensor]);
  }
  period_bytes *= static_cast<double>(shape.batch) * size_of(frozen_->type());
  const double most =
      context.device == Device::cpu ? most_step_bytes_on_cpu : most_step_bytes_on_gpu;
  longest_step_ =
      std::max<int64_t>(static_cast<int64_t>(most / period_bytes), 1) * geometry_.period;
  slides_.reserve(signals_.size());
  // A flush takes about `delay` inputs' worth of steps.
  reserve(std::max(shape.length, 1 + delay() / 8), context);
}

void Streamer::check(const Context& context) const {
  if (!frozen_->kernels(context).queue_of(context)) {
    refuse("a stream cannot be captured in a CUDA graph, as its launches change with each call");
  }
}

std::size_t Streamer::place_buffers(int64_t step, std::vector<Storage>& buffers) {
  const Lengths histories = progress_.most_held(0);
  const Lengths totals = progress_.most_held(step);
  const int64_t element_bytes = size_of(frozen_->type());
  std::size_t bytes = 0;
  const auto place = [&](int tensor, int64_t row, int64_t channels, int64_t bytes_each) {
    const double size = static_cast<double>(plan_.shape.batch) * static_cast<double>(channels) *
                        static_cast<double>(row * bytes_each);
    if (size + static_cast<double>(bytes) > most_bytes)
      refuse("the stream's tensors are too large");
    buffers[tensor] = {.home = Storage::Home::arena,
                       .place = bytes,
                       .first = aligned(kept_[tensor]),
                       .batch_stride = channels * row,
                       .channel_stride = row};
    bytes += round_up(static_cast<std::size_t>(size), graph::Arena::alignment);
  };
  for (const int tensor : signals_) {
    // With a spare history, no slide overlaps itself. An odd number of lines spreads the rows over
    // all of a cache's sets.
    const int64_t positions = totals[tensor] + histories[tensor] + 2 * aligned_positions;
    const int64_t lines = ceil_div(positions * element_bytes, line_bytes) | 1;
    place(tensor, lines * line_bytes / element_bytes, plan_.program->channels[tensor],
          element_bytes);
  }
  for (int i = 0; i < geometry_.operations(); ++i) {
    const int tensor = geometry_.result_of(i);
    if (geometry_.gives_table(i)) place(tensor, totals[tensor], 1, sizeof(pass::Moments));
  }
  return bytes;
}

void Streamer::reserve(int64_t length, const Context& context) {
  const int64_t step = std::min(length, longest_step_);
  if (step <= step_) return;
  check(context);
  progress_.find_kept(done_, outputs_, nullptr, kept_);
  std::vector<Storage> storage(plan_.storage.size());
  std::shared_ptr<std::byte> buffers = frozen_->allocate(place_buffers(step, storage));

  const auto has_history = [&](int tensor) { return kept_[tensor] < done_[tensor]; };
  slides_.clear();
  for (const int tensor : signals_) {
    if (!has_history(tensor)) continue;
    const Storage& stored = storage[tensor];
    const MutableSignal row{buffers.get() + stored.place, stored.batch_stride,
                            stored.channel_stride};
    slides_.push_back({signal({tensor}, kept_[tensor]), moved(row, kept_[tensor] - stored.first),
                       plan_.program->channels[tensor], done_[tensor] - kept_[tensor]});
  }
  frozen_->kernels(context).copy(slides_, plan_.shape.batch, frozen_->type(), context);
  plan_.storage = std::move(storage);
  buffers_ = std::move(buffers);
  step_ = step;
  reserve_scratch(context);
}

/// The kernels choose their form by the length, so this asks about lengths of every size.
void Streamer::reserve_scratch(const Context& context) {
  const Lengths totals = progress_.most_held(step_);
  for (const int tensor : signals_) plan_.ranges.set(tensor, graph::max_length, {});
  std::size_t bytes = 0;
  for (const graph::Operation& operation : plan_.program->operations) {
    constexpr int64_t middle = graph::max_length / 2;
    for (int64_t length = totals[operation.result]; length > 0; length = length * 3 / 4) {
      plan_.ranges.set(operation.result, graph::max_length, {middle, middle + length});
      bytes = std::max(bytes, plan_.scratch_bytes_of(operation, context));
    }
  }
  grow_scratch(bytes);
}

void Streamer::grow_scratch(std::size_t bytes) {
  if (bytes <= plan_.scratch_bytes) return;
  scratch_ = frozen_->allocate(bytes);
  plan_.scratch_bytes = bytes;
}

int64_t Streamer::push_length(int64_t length) {
  const int64_t inputs = done_[geometry_.input()];
  if (length < 0) refuse("a chunk's length must not be negative, but is ", length);
  if (length > progress_.most_inputs() - inputs) {
    refuse("this stream takes at most ", progress_.most_inputs(), " positions before a reset");
  }
  progress_.reach(inputs + length);
  return progress_.outputs() - outputs_;
}

int64_t Streamer::flush_length() const {
  const int64_t inputs = done_[geometry_.input()];
  if (inputs == 0) return 0;
  const graph::Program& program = *plan_.program;
  const Lengths of_nodes =
      graph::measure_lengths(program.graph.nodes, program.node_channels, {&inputs, 1});
  if (graph::stretches(program.graph, of_nodes)) {
    refuse("at a length of ", inputs, ", the network repeats a position, which a stream cannot");
  }
  return of_nodes[program.graph.outputs.front()] - outputs_;
}

int64_t Streamer::push(int64_t length, Signal x, MutableSignal y, const Context& context) {
  check(context);
  const int64_t count = push_length(length);
  if (length > 0 && x.data == nullptr) refuse("x is missing");
  if (count > 0 && y.data == nullptr) refuse("y is missing");
  for (int64_t taken = 0; taken < length; taken += step_) {
    const int64_t inputs = done_[geometry_.input()] + std::min(step_, length - taken);
    y = advance(inputs, moved(x, taken), y, nullptr, context);
  }
  return count;
}

int64_t Streamer::flush(MutableSignal y, const Context& context) {
  check(context);
  const int64_t count = flush_length();
  if (count > 0) {
    if (y.data == nullptr) refuse("y is missing");
    int64_t inputs = done_[geometry_.input()];
    const Lengths ends = geometry_.lengths_for(inputs);
    for (const int64_t all = outputs_ + count; outputs_ < all;) {
      y = advance(inputs += step_, {}, y, &ends, context);
    }
  }
  reset();
  return count;
}

void Streamer::reset() {
  outputs_ = 0;
  done_ = progress_.starts();
  for (const int tensor : signals_) plan_.storage[tensor].first = aligned(done_[tensor]);
}

MutableSignal Streamer::advance(int64_t inputs, Signal x, MutableSignal y, const Lengths* ends,
                                const Context& context) {
  progress_.reach(inputs);
  const Lengths& lengths = ends != nullptr ? *ends : progress_.lengths();
  for (int i = 0; i < std::ssize(targets_); ++i) {
    targets_[i] = std::max(done_[i], std::min(progress_.ready(i), lengths[i]));
  }
  slide_histories(ends, context);

  const graph::View input{.tensor = geometry_.input(), .channels = plan_.program->node_channels[0]};
  const int64_t taken = done_[input.tensor];
  copy(input, targets_[input.tensor] - taken, x, signal(input, taken), context);
  run_operations(lengths, context);
  done_ = targets_;

  const graph::View output = geometry_.output();
  const int64_t given = outputs_;
  outputs_ = std::max(given, std::min(progress_.outputs(), length_of(output, lengths)));
  if (outputs_ == given) return y;
  copy(output, outputs_ - given, signal(output, given), y, context);
  return moved(y, outputs_ - given);
}

void Streamer::slide_histories(const Lengths* ends, const Context& context) {
  progress_.find_kept(done_, outputs_, ends, kept_);
  slides_.clear();
  for (const int tensor : signals_) {
    Storage& storage = plan_.storage[tensor];
    if (targets_[tensor] - storage.first <= storage.channel_stride) continue;
    const int64_t kept = kept_[tensor];
    const Signal source = signal({tensor}, kept);
    const int64_t distance = aligned(kept) - std::exchange(storage.first, aligned(kept));
    if (targets_[tensor] - storage.first > storage.channel_stride ||
        done_[tensor] - kept > distance) {
      refuse("a stream's buffer is too short, which is a fault in atrous");
    }
    if (kept == done_[tensor]) continue;
    slides_.push_back(
        {source, signal({tensor}, kept), plan_.program->channels[tensor], done_[tensor] - kept});
  }
  frozen_->kernels(context).copy(slides_, plan_.shape.batch, frozen_->type(), context);
}

void Streamer::run_operations(const Lengths& lengths, const Context& context) {
  plan_.backend = selected_backend(context);
  plan_.ranges.set(geometry_.input(), lengths[geometry_.input()], {});
  std::size_t scratch_bytes = 0;
  for (int i = 0; i < geometry_.operations(); ++i) {
    const int result = geometry_.result_of(i);
    Range fresh{done_[result], targets_[result]};
    if (!fresh.is_empty()) fresh = geometry_.runnable(i, fresh, lengths);
    plan_.ranges.set(result, lengths[result], fresh);
    scratch_bytes =
        std::max(scratch_bytes, plan_.scratch_bytes_of(plan_.program->operations[i], context));
  }
  grow_scratch(scratch_bytes);  // In case `reserve` missed a form, or had another back end.

  const graph::Runner runner =
      frozen_->runner(plan_, {}, {}, {.arena = buffers_.get(), .scratch = scratch_.get()}, context);
  for (const graph::Operation& operation : plan_.program->operations) runner.run_alone(operation);
}

void Streamer::copy(graph::View view, int64_t length, Signal source, MutableSignal target,
                    const Context& context) const {
  if (length == 0) return;
  const Copy rows{source, target, view.channels, length};
  frozen_->kernels(context).copy({&rows, 1}, plan_.shape.batch, frozen_->type(), context);
}

template <class Void>
BasicSignal<Void> Streamer::moved(BasicSignal<Void> signal, int64_t positions) const {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  signal.data = static_cast<Byte*>(signal.data) + positions * size_of(frozen_->type());
  return signal;
}

}  // namespace atrous::engine
