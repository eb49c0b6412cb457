// The two kinds of run that substitutions take: the reference, and a batch of changes.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/cover.hpp"
#include "engine/frozen.hpp"

namespace atrous::engine {

/// What all runs of one call share.
struct Scan {
  const Frozen& frozen;
  const Coverer& coverer;
  std::shared_ptr<const graph::Program> batch_program;
  std::shared_ptr<const graph::Program> reference_program;  ///< It keeps the joints to the end.
  Engine::Shape shape;
  Signal x;
  const Engine::Changes& given;
  MutableSignal y;
  const Context& context;
};

/// The joints' values for the unchanged input, wherever some changes' windows need them.
class Reference {
 public:
  Reference(const Scan& scan, std::span<const Change> changes);

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  /// Allocates its bytes, and keeps them.
  void run();

  /// The rest of these two's fields are the batch's.
  [[nodiscard]] Overlay overlay_of(graph::View view) const;
  [[nodiscard]] PatchedRows rows_of(int tensor) const;

 private:
  const Scan* scan_;
  graph::Plan plan_;
  std::size_t bytes_ = 0;
  std::vector<std::size_t> interleaved_;  // The place of a tensor's copy for patched layers, or 0.
  std::shared_ptr<std::byte> memory_;
};

class Batch {
 public:
  /// Gives the changes their shifts.
  Batch(const Scan& scan, std::span<Change> changes);

  [[nodiscard]] std::size_t bytes() const {
    return plan_.arena_bytes + input_bytes_ + table_bytes_ + plan_.scratch_bytes;
  }
  void run(const Reference& reference, std::byte* memory) const;

 private:
  class Run;

  const Scan* scan_;
  std::span<const Change> changes_;
  graph::Plan plan_;
  std::size_t input_bytes_;
  std::size_t table_bytes_;
};

}  // namespace atrous::engine
