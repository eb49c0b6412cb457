// How far a stream can get in each tensor, which only the number of inputs so far decides.
#pragma once

#include "engine/geometry.hpp"

namespace atrous::engine {

class Progress {
 public:
  /// Throws if the network cannot stream.
  explicit Progress(const Geometry& geometry);

  /// Works out the others for this many inputs. It allocates nothing.
  void reach(int64_t inputs);
  /// What the lengths would be if the input ended here. None is less in the end.
  [[nodiscard]] const Lengths& lengths() const { return lengths_; }
  /// The positions before this one are final. It may be negative.
  [[nodiscard]] int64_t ready(int tensor) const { return ready_[tensor]; }
  [[nodiscard]] int64_t outputs() const {
    return std::max<int64_t>(final_in(geometry_->output()), 0);
  }

  /// The first position that anything needs of each tensor.
  [[nodiscard]] const Lengths& starts() const { return starts_; }
  /// The first position of each tensor that is still needed, when these are `done` and the caller
  /// has so many outputs. An operation that has reached its result's end, if given, needs nothing.
  void find_kept(const Lengths& done, int64_t outputs, const Lengths* ends, Lengths& kept) const;
  /// The most positions of each tensor that are needed at once, with so many new inputs.
  [[nodiscard]] Lengths most_held(int64_t new_inputs);

  [[nodiscard]] int64_t delay() const { return delay_; }
  [[nodiscard]] int64_t most_inputs() const { return 2 * far_; }

 private:
  /// What an operation waits for at the start, beyond its windows.
  struct Start {
    std::vector<int64_t> operands;  ///< The final positions of each access.
    int64_t results = 0;
    /// How far it may look back from its next result, when the right padding comes.
    int64_t rewind = 0;
  };

  [[nodiscard]] int64_t final_in(graph::View view) const {
    return std::min(ready_[view.tensor], lengths_[view.tensor] - view.right) - view.left;
  }
  [[nodiscard]] Start start_of(int operation) const;
  void find_far();
  void find_starts();
  void find_warm_up();
  void find_delay();

  const Geometry* geometry_;
  std::vector<Start> operations_;
  Lengths node_lengths_;
  Lengths lengths_;
  Lengths ready_;
  Lengths starts_;
  bool is_warm_ = false;  // No operation waits for its start.
  int64_t warm_up_ = 0;   // The inputs that this takes.
  int64_t far_ = 0;       // A number of inputs, in whole periods, that is far from both limits.
  int64_t delay_ = 0;
};

}  // namespace atrous::engine
