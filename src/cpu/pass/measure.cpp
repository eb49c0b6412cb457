#include "cpu/pass/measure.hpp"

#include <cmath>

namespace atrous::cpu {
namespace {

using pass::Statistics;

Regions regions_of(const pass::Values& values) {
  return Regions::along_rows(values.batch, values.channels, values.length);
}

/// The moments of `rows` neighbouring rows, from the scatters of their parts.
pass::Moments combine(const Scatter* scatters, int64_t rows, const Partition& parts, float eps) {
  const auto sum = [&](auto term) {
    double total = 0;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t part = 0; part < parts.count(); ++part) {
        total += term(scatters[row * parts.count() + part], static_cast<double>(parts[part].size));
      }
    }
    return total;
  };
  const double count = sum([](Scatter, double size) { return size; });
  const double mean = sum([](Scatter part, double size) { return part.mean * size; }) / count;
  const double squares = sum([=](Scatter part, double size) {
    return part.squares + size * (part.mean - mean) * (part.mean - mean);
  });
  const double variance = squares < 0 ? 0 : squares / count;
  return {static_cast<float>(mean), static_cast<float>(1 / std::sqrt(variance + eps))};
}

}  // namespace

std::size_t measure_workspace_bytes(const pass::Measure& measure) {
  if (measure.statistics == Statistics::position) return 0;
  const pass::Values& values = measure.values;
  return values.batch * values.channels * regions_of(values).positions.count() * sizeof(Scatter);
}

void run_measure(const StripKernels& kernels, const pass::Measure& measure,
                 const Context& context) {
  const pass::Values& values = measure.values;
  const Evaluator evaluator(kernels, values);
  if (measure.statistics == Statistics::position) {
    const Regions regions = Regions::across_rows(values.batch, values.channels, values.length);
    return regions.for_each(context, 1, [&](const Region& region) {
      const int64_t first = region.sample * values.length + region.positions.first;
      kernels.measure_positions(evaluator.evaluate(region), measure.eps, measure.moments + first);
    });
  }
  // The rows that share their moments are neighbours in the workspace.
  const bool is_of_batch = measure.statistics == Statistics::batch;
  const Regions regions = regions_of(values);
  const int64_t parts = regions.positions.count();
  const int64_t sample_stride = is_of_batch ? parts : values.channels * parts;
  const int64_t channel_stride = is_of_batch ? values.batch * parts : parts;
  auto* const scatters = static_cast<Scatter*>(context.workspace);
  regions.for_each(context, 1, [&](const Region& region) {
    const int64_t first = region.sample * sample_stride + region.channels.first * channel_stride +
                          region.positions.first / regions.positions.part_size();
    kernels.measure_rows(evaluator.evaluate(region), scatters + first, channel_stride);
  });
  const int64_t count = is_of_batch ? values.channels : values.batch * measure.groups;
  const int64_t rows = values.batch * values.channels / count;
  run_tasks(context, count, 8 * rows * parts, [&](int64_t index) {
    measure.moments[index] =
        combine(scatters + index * rows * parts, rows, regions.positions, measure.eps);
  });
}

}  // namespace atrous::cpu
