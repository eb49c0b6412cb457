// Operators on engines and streams, which Python holds by number. python/atrous/_engine.py has
// checked the devices and the types.
#include <torch/csrc/stable/library.h>

#include <mutex>
#include <unordered_map>
#include <vector>

#include "atrous/engine.hpp"
#include "call.hpp"
#include "network_arguments.hpp"

namespace atrous::binding {
namespace {

using std::int64_t;

/// An engine, or one of its streams.
struct Held {
  Engine engine;
  Place place;
  std::optional<Stream> stream{};
  int64_t batch = 0;

  [[nodiscard]] Signal input(Views& views, const Tensor& x, int64_t samples) const {
    return views.signal("x", x, {samples, engine.input_channels(), x.size(2)},
                        engine.format().type);
  }
  [[nodiscard]] Tensor output(int64_t samples, int64_t length) const {
    return allocate(place, {samples, engine.output_channels(), length},
                    dtype_of(engine.format().type));
  }
  Stream& open_stream() {
    if (!stream) refuse("an engine is no stream");
    return *stream;
  }
};

class Registry {
 public:
  int64_t add(Held held) {
    const std::scoped_lock lock(mutex_);
    entries_[++newest_] = std::make_shared<Held>(std::move(held));
    return newest_;
  }
  std::shared_ptr<Held> find(int64_t number) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(number);
    if (found == entries_.end()) refuse("there is no engine or stream ", number);
    return found->second;
  }
  void remove(int64_t number) {
    const std::scoped_lock lock(mutex_);
    entries_.erase(number);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<int64_t, std::shared_ptr<Held>> entries_;
  int64_t newest_ = 0;
};

/// Never destroyed, as PyTorch's allocators may be gone by then.
Registry& registry() {
  static auto* const only = new Registry;
  return *only;
}

Allocator allocator_on(Place place) {
  return [place](std::size_t bytes) {
    const auto tensor = std::make_shared<Tensor>(
        allocate(place, {static_cast<int64_t>(bytes)}, aoti_torch_dtype_uint8()));
    return std::shared_ptr<void>(tensor, tensor->data_ptr());
  };
}

MutableSignal rows_of(const Tensor& y) {
  return MutableSignal::dense(y.data_ptr(), y.size(1), y.size(2));
}

/// A path need not be valid text, so it arrives as bytes.
std::filesystem::path path_of(const std::vector<int64_t>& bytes) {
  return std::string(bytes.begin(), bytes.end());
}

/// The parameters are on the CPU. `like` has the engine's device and type.
int64_t freeze(const Tensor& graph, const std::vector<Tensor>& parameters, const Tensor& like,
               int64_t input_layout, int64_t output_layout) {
  const KnownNetwork& network = KnownNetwork::find(graph);
  const DataType type = type_of("the example", like);
  Views views({.type = aoti_torch_device_type_cpu()});
  const std::vector<LayerWeights> weights = weights_of(network, parameters, views, type, {});
  const Place place = Place::of(like);
  const Call call(place, {});
  const Engine::Format format{type, static_cast<Engine::Layout>(input_layout),
                              static_cast<Engine::Layout>(output_layout)};
  return registry().add(
      {Engine(network.graph(), weights, format, call.context(), allocator_on(place)), place});
}

/// This and `save` return the system's error as a negative number.
int64_t load(const std::vector<int64_t>& path, const Tensor& like) {
  const Place place = Place::of(like);
  const Call call(place, {});
  try {
    return registry().add(
        {Engine::load(path_of(path), call.context(), allocator_on(place)), place});
  } catch (const std::filesystem::filesystem_error& error) {
    return -error.code().value();
  }
}

int64_t save(int64_t number, const std::vector<int64_t>& path) {
  try {
    registry().find(number)->engine.save(path_of(path));
    return 0;
  } catch (const std::filesystem::filesystem_error& error) {
    return -error.code().value();
  }
}

/// The type, the two layouts, the input's channels, and a stream's delay.
std::vector<int64_t> describe(int64_t number) {
  const std::shared_ptr<Held> held = registry().find(number);
  const auto [type, input, output] = held->engine.format();
  return {static_cast<int64_t>(type), static_cast<int64_t>(input), static_cast<int64_t>(output),
          held->engine.input_channels(), held->stream ? held->stream->delay() : 0};
}

void release(int64_t number) { registry().remove(number); }

Tensor run(int64_t number, const Tensor& x, int64_t flag_bits) {
  const std::shared_ptr<Held> held = registry().find(number);
  const Flags flags{flag_bits};
  Call call(held->place, flags);
  Views views(held->place);
  const Engine::Shape shape{x.size(0), x.size(2), flags.allow_tf32()};
  Tensor y = held->output(shape.batch, held->engine.output_length(shape.length));
  held->engine.run(shape, held->input(views, x, shape.batch), rows_of(y), call.launch_context(0));
  return y;
}

Tensor substitute(int64_t number, const Tensor& x, const Tensor& positions, const Tensor& values,
                  int64_t window, int64_t memory, int64_t flag_bits) {
  const std::shared_ptr<Held> held = registry().find(number);
  const Engine& engine = held->engine;
  const Flags flags{flag_bits};
  Call call(held->place, flags);
  Views views(held->place);
  Views on_host({.type = aoti_torch_device_type_cpu()});
  const int64_t count = positions.numel();
  const auto* const first = static_cast<const int64_t*>(
      on_host.table("positions", positions, {count}, aoti_torch_dtype_int64()));
  const Engine::Changes changes{
      .positions = {first, static_cast<std::size_t>(count)},
      .values = views.table("values", values, {count, engine.input_channels()},
                            dtype_of(engine.format().type)),
      .window = window,
      .memory = static_cast<std::size_t>(memory)};
  const Engine::Shape shape{1, x.size(2), flags.allow_tf32()};
  Tensor y = held->output(count, window > 0 ? window : engine.output_length(shape.length));
  engine.substitute(shape, held->input(views, x, 1), changes, rows_of(y), call.launch_context(0));
  return y;
}

int64_t open_stream(int64_t number, int64_t batch, int64_t flag_bits) {
  const std::shared_ptr<Held> held = registry().find(number);
  const Flags flags{flag_bits};
  const Call call(held->place, flags);
  Stream stream = held->engine.stream({batch, 0, flags.allow_tf32()}, call.context());
  return registry().add({held->engine, held->place, std::move(stream), batch});
}

Tensor push(int64_t number, const Tensor& x, int64_t flag_bits) {
  const std::shared_ptr<Held> held = registry().find(number);
  Stream& stream = held->open_stream();
  Call call(held->place, {flag_bits});
  Views views(held->place);
  const Signal chunk = held->input(views, x, held->batch);
  Tensor y = held->output(held->batch, stream.push_length(x.size(2)));
  stream.reserve(x.size(2), call.context());
  stream.push(x.size(2), chunk, rows_of(y), call.launch_context(0));
  return y;
}

Tensor flush(int64_t number, int64_t flag_bits) {
  const std::shared_ptr<Held> held = registry().find(number);
  Stream& stream = held->open_stream();
  Call call(held->place, {flag_bits});
  Tensor y = held->output(held->batch, stream.flush_length());
  stream.flush(rows_of(y), call.launch_context(0));
  return y;
}

void reset(int64_t number) { registry().find(number)->open_stream().reset(); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(atrous, library) {
  library.def(
      "_freeze(Tensor graph, Tensor[] parameters, Tensor like, int input_layout, "
      "int output_layout) -> int");
  library.def("_load_engine(int[] path, Tensor like) -> int");
  library.def("_save_engine(int engine, int[] path) -> int");
  library.def("_describe_engine(int engine) -> int[]");
  library.def("_release_engine(int engine) -> ()");
  library.def("_run_engine(int engine, Tensor x, int flags) -> Tensor");
  library.def(
      "_substitute(int engine, Tensor x, Tensor positions, Tensor values, int window, int memory, "
      "int flags) -> Tensor");
  library.def("_open_stream(int engine, int batch, int flags) -> int");
  library.def("_push(int stream, Tensor x, int flags) -> Tensor");
  library.def("_flush(int stream, int flags) -> Tensor");
  library.def("_reset_stream(int stream) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(atrous, CompositeExplicitAutograd, library) {
  library.impl("_freeze", TORCH_BOX(&freeze));
  library.impl("_load_engine", TORCH_BOX(&load));
  library.impl("_save_engine", TORCH_BOX(&save));
  library.impl("_describe_engine", TORCH_BOX(&describe));
  library.impl("_release_engine", TORCH_BOX(&release));
  library.impl("_run_engine", TORCH_BOX(&run));
  library.impl("_substitute", TORCH_BOX(&substitute));
  library.impl("_open_stream", TORCH_BOX(&open_stream));
  library.impl("_push", TORCH_BOX(&push));
  library.impl("_flush", TORCH_BOX(&flush));
  library.impl("_reset_stream", TORCH_BOX(&reset));
}

}  // namespace atrous::binding
