#include "cpu/fma_peak.hpp"

#include <chrono>

#include "cpu/parallel.hpp"

namespace atrous::cpu {

double measure_fma_flops(const Context& context) {
  constexpr int tasks = 64;
  constexpr int steps = 100000;
  constexpr int chains = 48;
  const auto start = std::chrono::steady_clock::now();
  run_tasks(context, tasks, [](std::int64_t task) {
    float sums[chains];
    for (int i = 0; i < chains; ++i) sums[i] = static_cast<float>(task + i);
    for (int step = 0; step < steps; ++step) {
      for (float& sum : sums) sum = sum * 0.5F + 1;
    }
    volatile float sink = 0;
    for (const float sum : sums) sink = sink + sum;
  });
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  return 2.0 * tasks * steps * chains / time.count();
}

}  // namespace atrous::cpu
