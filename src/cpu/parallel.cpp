#include "cpu/parallel.hpp"

#include <array>
#include <atomic>

namespace atrous::cpu {

void run_balanced(const Context& context, int64_t count, const std::function<void(int64_t)>& task) {
  std::array<std::atomic<bool>, max_balanced_tasks> taken{};
  const auto is_taken = [&](int64_t index) { return taken[index].load(std::memory_order_relaxed); };
  const auto run_if_free = [&](int64_t index) {
    if (is_taken(index) || taken[index].exchange(true, std::memory_order_relaxed)) return false;
    task(index);
    return true;
  };
  const auto run_and_help = [&](int64_t index) {
    const bool ends_share = run_if_free(index) && (index + 1 == count || is_taken(index + 1));
    if (!ends_share) return;
    // From the back, so that the owners keep their runs of neighbouring tiles.
    for (int64_t other = count - 1; other >= 0; --other) run_if_free(other);
  };
  context.parallel_for(count, std::cref(run_and_help));
}

}  // namespace atrous::cpu
