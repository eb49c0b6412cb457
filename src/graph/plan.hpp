// What a Schedule holds: the launches for one shape, and where each tensor lives.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "graph/program.hpp"
#include "graph/ranges.hpp"

namespace atrous::graph {

struct Storage {
  enum class Home : std::uint8_t { nowhere, input, output, arena };

  Home home = Home::nowhere;
  std::size_t place = 0;       ///< The input's or output's number, or the offset in the arena.
  int64_t first = 0;           ///< The first position that is stored.
  int64_t channel_stride = 0;  ///< In the arena.
};

/// Consecutive operations of the program.
struct Launch {
  int first = 0;
  int count = 1;
};

struct Plan {
  Plan(std::shared_ptr<const Program> program, const NetworkShape& shape, const Context& context);

  /// An operation's layer, on just the positions that are needed.
  [[nodiscard]] Problem problem_of(const Layer& layer, const Operation& operation) const;
  /// Whether an output is a copy of a tensor that lives elsewhere.
  [[nodiscard]] bool is_copied(std::size_t output) const;

  std::shared_ptr<const Program> program;
  NetworkShape shape;
  Backend backend;
  std::size_t shared_memory_limit;
  Ranges ranges;
  std::vector<Launch> launches;
  std::vector<Storage> storage;  ///< Of each tensor.

  // The workspace holds the arena, and then the kernels' own workspace.
  std::size_t arena_bytes = 0;
  std::size_t scratch_bytes = 0;
};

}  // namespace atrous::graph
