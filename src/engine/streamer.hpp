// What a Stream holds. Each tensor has a buffer of its own, with its history and then its new
// positions. When that is full, the history slides to the front.
#pragma once

#include <memory>
#include <vector>

#include "engine/frozen.hpp"
#include "engine/progress.hpp"

namespace atrous::engine {

class Streamer {
 public:
  Streamer(std::shared_ptr<const Frozen> frozen, const Engine::Shape& shape,
           const Context& context);

  [[nodiscard]] int64_t delay() const { return progress_.delay(); }
  void reserve(int64_t length, const Context& context);
  [[nodiscard]] int64_t push_length(int64_t length);
  [[nodiscard]] int64_t flush_length() const;
  int64_t push(int64_t length, Signal x, MutableSignal y, const Context& context);
  int64_t flush(MutableSignal y, const Context& context);
  void reset();

 private:
  void check(const Context& context) const;
  /// Returns the bytes that these take.
  std::size_t place_buffers(int64_t step, std::vector<graph::Storage>& buffers);
  void reserve_scratch(const Context& context);
  void grow_scratch(std::size_t bytes);

  /// Computes what so many inputs allow, with the new ones in x. Past the input's end, the count
  /// goes on as if more came, and `ends` has the lengths. Returns the rest of y.
  MutableSignal advance(int64_t inputs, Signal x, MutableSignal y, const Lengths* ends,
                        const Context& context);
  void slide_histories(const Lengths* ends, const Context& context);
  void run_operations(const Lengths& lengths, const Context& context);
  void copy(graph::View view, int64_t length, Signal source, MutableSignal target,
            const Context& context) const;

  [[nodiscard]] MutableSignal signal(graph::View view, int64_t first) const {
    return plan_.signal(view, first, {}, buffers_.get());
  }
  template <class Void>
  [[nodiscard]] BasicSignal<Void> moved(BasicSignal<Void> signal, int64_t positions) const;

  std::shared_ptr<const Frozen> frozen_;
  const Geometry& geometry_;
  Progress progress_;
  graph::Plan plan_;  // Its ranges and its storage's first positions move with the stream.
  std::shared_ptr<std::byte> buffers_;
  std::shared_ptr<std::byte> scratch_;
  int64_t step_ = 0;  // The most inputs that the buffers take at once.
  int64_t longest_step_ = 0;
  std::vector<int> signals_;  // The tensors that have a history.

  int64_t outputs_ = 0;
  // Of each tensor:
  Lengths done_;
  Lengths targets_;
  Lengths kept_;
  std::vector<Copy> slides_;
};

}  // namespace atrous::engine
