#include "cpu/fma_peak.hpp"

#include <algorithm>
#include <chrono>

#include "cpu/instruction_sets.hpp"
#include "cpu/parallel.hpp"

namespace atrous::cpu {

double measure_fma_flops(const Context& context) {
  const Microkernels* micro = find_microkernels(selected_backend(context));
  if (micro == nullptr) throw Error("the FMA peak needs a CPU context");

  constexpr std::int64_t tasks = 960;  // Divides evenly among most thread counts.
  const double flops_per_round = tasks * micro->spin(1);
  double best = 0;
  double elapsed = 0;
  for (std::int64_t rounds = 256; elapsed < 0.05;) {
    const auto start = std::chrono::steady_clock::now();
    run_tasks(context, tasks, 1 << 20, [&](std::int64_t /*task*/) { micro->spin(rounds); });
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, flops_per_round * static_cast<double>(rounds) / time.count());
    elapsed += time.count();
    if (time.count() < 0.004) rounds *= 2;
  }
  return best;
}

}  // namespace atrous::cpu
