#include "atrous/engine.hpp"

#include <utility>

#include "engine/streamer.hpp"
#include "engine/substitute.hpp"
#include "graph/refuse.hpp"

namespace atrous {

using engine::Frozen;
using engine::Model;
using std::int64_t;

Engine::Engine(std::shared_ptr<const Frozen> frozen) : frozen_(std::move(frozen)) {}

Engine::Engine(const Graph& graph, std::span<const LayerWeights> weights, Format format,
               const Context& context, Allocator allocator)
    : Engine(std::make_shared<Frozen>(Model::copy_of({graph, format}, weights), context,
                                      std::move(allocator))) {}

Engine Engine::load(const std::filesystem::path& path, const Context& context,
                    Allocator allocator) {
  const auto read = [&] {
    try {
      return Model::load(path);
    } catch (const Error& error) {
      graph::refuse("cannot load ", path, ": ", error.what());
    }
  };
  return Engine(std::make_shared<Frozen>(read(), context, std::move(allocator)));
}

void Engine::save(const std::filesystem::path& path) const {
  try {
    frozen_->model.save(path);
  } catch (const Error& error) {
    graph::refuse("cannot save ", path, ": ", error.what());
  }
}

Engine::Format Engine::format() const { return frozen_->model.description().format; }

int64_t Engine::input_channels() const { return frozen_->program->node_channels.front(); }

int64_t Engine::output_channels() const { return frozen_->program->outputs.front().channels; }

int64_t Engine::output_length(int64_t length) const {
  const graph::Program& program = *frozen_->program;
  return graph::measure_lengths(program.graph.nodes, program.node_channels,
                                {&length, 1})[program.graph.outputs.front()];
}

void Engine::run(const Shape& shape, Signal x, MutableSignal y, const Context& context) const {
  frozen_->run(shape, x, y, context);
}

void Engine::substitute(const Shape& shape, Signal x, const Changes& changes, MutableSignal y,
                        const Context& context) const {
  engine::substitute(*frozen_, shape, x, changes, y, context);
}

Stream Engine::stream(const Shape& shape, const Context& context) const {
  return Stream(std::make_unique<engine::Streamer>(frozen_, shape, context));
}

Stream::Stream(std::unique_ptr<engine::Streamer> streamer) : streamer_(std::move(streamer)) {}
Stream::Stream(Stream&&) noexcept = default;
Stream& Stream::operator=(Stream&&) noexcept = default;
Stream::~Stream() = default;

int64_t Stream::delay() const { return streamer_->delay(); }

void Stream::reserve(int64_t length, const Context& context) {
  streamer_->reserve(length, context);
}

int64_t Stream::push_length(int64_t length) const { return streamer_->push_length(length); }

int64_t Stream::flush_length() const { return streamer_->flush_length(); }

int64_t Stream::push(int64_t length, Signal x, MutableSignal y, const Context& context) {
  return streamer_->push(length, x, y, context);
}

int64_t Stream::flush(MutableSignal y, const Context& context) {
  return streamer_->flush(y, context);
}

void Stream::reset() { streamer_->reset(); }

}  // namespace atrous
