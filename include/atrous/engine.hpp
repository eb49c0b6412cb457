#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>

#include "atrous/context.hpp"
#include "atrous/graph.hpp"
#include "atrous/layer.hpp"
#include "atrous/views.hpp"

// Frozen networks. Their calls ignore a context's workspace, and take memory from an Allocator.
namespace atrous {

/// Gives memory on the engine's device, aligned to `workspace_alignment`. On a GPU, queued work may
/// still use it when the last pointer goes, so free it in the stream's order. An empty one serves
/// the CPU alone.
using Allocator = std::function<std::shared_ptr<void>(std::size_t bytes)>;

namespace engine {
class Frozen;
class Streamer;
}  // namespace engine

/// One endless input, a chunk at a time. It serves one thread and one CUDA stream at a time.
class Stream {
 public:
  Stream(Stream&&) noexcept;
  Stream& operator=(Stream&&) noexcept;
  ~Stream();

  /// The input positions that an output waits for.
  [[nodiscard]] std::int64_t delay() const;
  /// Makes room to take chunks of this length in one piece. Longer ones work too, in several.
  void reserve(std::int64_t length, const Context& context);

  /// The output positions that the next call would write.
  [[nodiscard]] std::int64_t push_length(std::int64_t length) const;
  [[nodiscard]] std::int64_t flush_length() const;

  /// Writes the outputs that no later input can change, and returns their number.
  std::int64_t push(std::int64_t length, Signal x, MutableSignal y, const Context& context);
  /// Ends the input, writes the other outputs, returns their number, and resets the stream.
  std::int64_t flush(MutableSignal y, const Context& context);
  void reset();

 private:
  friend class Engine;
  explicit Stream(std::unique_ptr<engine::Streamer> streamer);

  std::unique_ptr<engine::Streamer> streamer_;
};

/// A network of one input and one output, with its own copy of the weights. It never changes, and
/// is cheap to copy.
class Engine {
 public:
  /// The axes of a tensor in Python: batch, channel and position. In C++, all are `ncl`.
  enum class Layout : std::uint8_t { ncl, nlc, nl };

  struct Format {
    DataType type = DataType::f32;  ///< Of the input and the output.
    Layout input = Layout::ncl;
    Layout output = Layout::ncl;
  };

  struct Shape {
    std::int64_t batch = 1;
    std::int64_t length = 0;  ///< Of the input.
    bool allow_tf32 = true;
  };

  /// Changes to one sample, each of one position.
  struct Changes {
    std::span<const std::int64_t> positions{};  ///< In host memory.
    const void* values = nullptr;               ///< Dense: (changes, input channels).
    std::int64_t window = 0;                    ///< Output positions a change. 0 means all.
    std::size_t memory = std::size_t{1} << 30;  ///< The most bytes to allocate.
  };

  /// Copies the weights, which are in host memory, to the context's device.
  Engine(const Graph& graph, std::span<const LayerWeights> weights, Format format,
         const Context& context, Allocator allocator = {});

  /// These two throw std::filesystem::filesystem_error where the system fails.
  static Engine load(const std::filesystem::path& path, const Context& context,
                     Allocator allocator = {});
  void save(const std::filesystem::path& path) const;

  [[nodiscard]] Format format() const;
  [[nodiscard]] std::int64_t input_channels() const;
  [[nodiscard]] std::int64_t output_channels() const;
  /// Throws if the length does not fit the graph.
  [[nodiscard]] std::int64_t output_length(std::int64_t length) const;

  void run(const Shape& shape, Signal x, MutableSignal y, const Context& context) const;
  /// Sample m of y gets the output for x with change m. The shape's batch is 1.
  void substitute(const Shape& shape, Signal x, const Changes& changes, MutableSignal y,
                  const Context& context) const;
  /// The shape's length is reserved.
  [[nodiscard]] Stream stream(const Shape& shape, const Context& context) const;

 private:
  explicit Engine(std::shared_ptr<const engine::Frozen> frozen);

  std::shared_ptr<const engine::Frozen> frozen_;
};

}  // namespace atrous
