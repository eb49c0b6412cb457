// What a Schedule holds: the launches for one shape, and where each tensor lives.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "graph/chain_launch.hpp"
#include "graph/program.hpp"
#include "graph/ranges.hpp"
#include "graph/weights.hpp"
#include "graph/wide_launch.hpp"
#include "network_kernels.hpp"

namespace atrous::graph {

struct Storage {
  enum class Home : std::uint8_t { nowhere, input, output, arena };

  Home home = Home::nowhere;
  std::size_t place = 0;  ///< The input's or output's number, or the offset in the arena.
  int64_t first = 0;      ///< The first position that is stored.
  // In the arena, counting elements, or chunks if the tensor is blocked:
  int64_t batch_stride = 0;
  int64_t channel_stride = 0;
  bool is_interleaved = false;  ///< See plan/chain_job.hpp.
};

/// Consecutive operations of the program.
struct Launch {
  int first = 0;
  int count = 1;
  std::unique_ptr<const ChainLaunch> chain{};  ///< Both are null for one operation alone.
  std::unique_ptr<const WideLaunch> wide{};
  bool is_owners = false;
};

constexpr bool may_round(const NetworkShape& shape) {
  return shape.allow_tf32 || shape.type != DataType::f32;
}

struct Plan {
  Plan(std::shared_ptr<const Program> program, const NetworkShape& shape, const Context& context,
       const NetworkKernels& kernels);
  /// For a part of a call. It has no launches and no storage yet.
  Plan(std::shared_ptr<const Program> program, NetworkShape shape, Ranges part,
       const Context& context, const NetworkKernels& kernels);

  /// Lists the launches, and places what has no storage. The `exposed` tensors get plain rows.
  void lay_out(const Context& context, std::span<const int> exposed = {});
  /// What the kernels of an operation alone take of the workspace.
  [[nodiscard]] std::size_t scratch_bytes_of(const Operation& operation,
                                             const Context& context) const;

  [[nodiscard]] std::span<const Operation> operations_of(const Launch& launch) const {
    return std::span(program->operations).subspan(launch.first, launch.count);
  }
  [[nodiscard]] std::size_t workspace_bytes() const {
    return arena_bytes + derived_bytes + packed_bytes + scratch_bytes;
  }

  /// An operation's layer, on just the positions that are needed.
  [[nodiscard]] Problem problem_of(const Layer& layer, const Operation& operation) const;
  /// A view from its position `first` on. Nothing writes to an input.
  [[nodiscard]] MutableSignal signal(View view, int64_t first, const NetworkArgs& args,
                                     std::byte* arena) const;
  [[nodiscard]] pass::Moments* moments(int tensor, std::byte* arena) const {
    return reinterpret_cast<pass::Moments*>(arena + storage[tensor].place);
  }
  /// Whether an output is a copy of a tensor that lives elsewhere.
  [[nodiscard]] bool is_copied(std::size_t output) const;

  std::shared_ptr<const Program> program;
  NetworkShape shape;
  Backend backend;
  std::size_t shared_memory_limit;
  const NetworkKernels* kernels;
  const ChainKernels* chain_kernels;
  const WideKernels* wide_kernels;
  Ranges ranges;
  /// In order. The plan's owner runs these itself, and takes interleaved tensors as a chain does.
  std::vector<int> owners_operations;
  std::vector<Launch> launches;
  float cycles = 0;              ///< Their estimate, which is infinite where no chain may run.
  std::vector<Storage> storage;  ///< Of each tensor.
  /// See by_sample.hpp. With it, the workspace holds neither an arena nor scratch memory.
  std::unique_ptr<const Plan> of_one_sample;

  // The workspace holds the arena, the derived weights, the packed weights, and the
  // kernels' own workspace.
  std::size_t arena_bytes = 0;
  SourceReading source_reading;
  std::size_t derived_bytes = 0;
  std::size_t packed_bytes = 0;
  std::size_t scratch_bytes = 0;
  std::size_t zeros_offset = 0;  ///< Among the packed weights: the wide kernel's padding.
};

}  // namespace atrous::graph
