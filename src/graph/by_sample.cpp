#include "graph/by_sample.hpp"

#include <utility>

namespace atrous::graph {
namespace {

/// Nothing tells the number of threads, and each needs a sample.
constexpr int64_t least_batch = 64;
/// Of a sample's arena. Below, starting its layers takes too long. Above, it leaves L2.
constexpr std::size_t least_bytes = 128 << 10;
constexpr std::size_t most_bytes = 2 << 20;
/// Each sample reads all weights anew, and transforms them for the spectral form.
constexpr int64_t least_values_per_weight = 4;

bool outweighs_its_weights(const Plan& plan) {
  int64_t surplus = 0;
  for (const Operation& operation : plan.program->operations) {
    if (!operation.layer) continue;
    const Layer& layer = plan.program->layer_of(operation);
    const int64_t filter = layer.in_channels * layer.kernel_size;
    surplus += layer.out_channels *
               (plan.ranges.needed(operation.result).size() - least_values_per_weight * filter);
  }
  return surplus > 0;
}

}  // namespace

std::unique_ptr<const Plan> plan_one_sample(const Plan& batch, const Context& context) {
  if (batch.shape.batch < least_batch) return nullptr;
  NetworkShape shape = batch.shape;
  shape.batch = 1;
  auto sample = std::make_unique<const Plan>(batch.program, shape, context, *batch.kernels);
  const bool fits = sample->arena_bytes >= least_bytes && sample->arena_bytes <= most_bytes;
  return fits && outweighs_its_weights(*sample) ? std::move(sample) : nullptr;
}

}  // namespace atrous::graph
