#pragma once

#include <algorithm>
#include <functional>

#include "atrous/context.hpp"
#include "cpu/tiling.hpp"

namespace atrous::cpu {

inline constexpr int64_t max_balanced_tasks = 4096;

/// `context.parallel_for`, but a thread that has finished its share takes what is left of the
/// others'. Pools such as PyTorch's deal out equal shares, and would wait for the slowest core.
void run_balanced(const Context& context, int64_t count, const std::function<void(int64_t)>& task);

/// Runs task(0) ... task(count - 1). `cycles` is a task's rough cost: cheap ones are grouped, so
/// that a small call wakes no thread.
template <class Task>
void run_tasks(const Context& context, int64_t count, int64_t cycles, const Task& task) {
  constexpr int64_t cycles_worth_a_thread = 16384;
  const int64_t worthwhile = ceil_div(cycles_worth_a_thread, std::max<int64_t>(cycles, 1));
  const int64_t group_size =
      context.parallel_for ? std::max(worthwhile, ceil_div(count, max_balanced_tasks)) : count;
  const auto run_group = [&](int64_t group) {
    const int64_t end = std::min(count, (group + 1) * group_size);
    for (int64_t index = group * group_size; index < end; ++index) task(index);
  };
  if (count > group_size) {
    run_balanced(context, ceil_div(count, group_size), std::cref(run_group));
  } else {
    run_group(0);
  }
}

/// Runs task(channel, tile index, tile) for all tiles of each channel.
template <class Task>
void for_each_patch(const Context& context, int64_t channels, const Tiling& tiles,
                    const Task& task) {
  run_tasks(context, channels * tiles.count(), tiles.largest().size(), [&](int64_t index) {
    const int64_t tile = index / channels;
    task(index % channels, tile, tiles[tile]);
  });
}

}  // namespace atrous::cpu
