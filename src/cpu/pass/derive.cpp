#include "cpu/pass/derive.hpp"

#include <algorithm>

#include "cpu/elements.hpp"

namespace atrous::cpu {
namespace {

pass::Terms norm_of(const pass::Derivation& job, int64_t output) {
  return pass::running_terms(job.norm, job.eps, output, read_or);
}

void derive_bias(const pass::Derivation& job) {
  for (int64_t output = 0; output < job.out_channels; ++output) {
    const pass::Terms norm = norm_of(job, output);
    job.bias[output] = (read_or(job.source_bias, output, 0) - norm.mean) * norm.scale + norm.shift;
  }
  for (int64_t phase = 1; job.is_transposed && phase < job.phases; ++phase) {
    std::copy_n(job.bias, job.out_channels, job.bias + phase * job.out_channels);
  }
}

/// The source's filters between some outputs and inputs, in its own order.
Strip read_source(const StripKernels& kernels, const pass::Derivation& job, Range outputs,
                  Range inputs) {
  const Range rows = job.is_transposed ? inputs : outputs;
  const Range filters = job.is_transposed ? outputs : inputs;
  const int64_t stride = (job.is_transposed ? job.out_channels : job.in_channels) * job.kernel_size;
  const Region region{0, rows, {filters.first * job.kernel_size, filters.size * job.kernel_size}};
  const Strip strip = take_strip(Buffer::values, rows.size, region.positions.size);
  kernels.read(job.source.type, region.of(Signal{job.source.data, 0, stride}, job.source.type),
               strip);
  return strip;
}

void derive_block(const StripKernels& kernels, const pass::Derivation& job, Range outputs,
                  Range inputs) {
  const Strip source = read_source(kernels, job, outputs, inputs);
  const int64_t output_step = job.is_transposed ? job.kernel_size : source.pitch;
  const int64_t input_step = job.is_transposed ? source.pitch : job.kernel_size;
  const int64_t taps = job.taps;
  const Strip row = take_strip(Buffer::result, 1, inputs.size * taps);
  for (int64_t output = outputs.first; output < outputs.end(); ++output) {
    const float scale = norm_of(job, output).scale;
    const float* const filters = source.data + (output - outputs.first) * output_step;
    for (int64_t phase = 0; phase < job.phases; ++phase) {
      for (int64_t tap = 0; tap < taps; ++tap) {
        const float* const from = filters + job.first_phase + phase +
                                  (job.is_transposed ? taps - 1 - tap : tap) * job.period;
        for (int64_t i = 0; i < inputs.size; ++i) {
          row.data[i * taps + tap] = from[i * input_step] * scale;
        }
      }
      const int64_t block =
          job.is_transposed ? phase * job.out_channels + output : output * job.phases + phase;
      const int64_t first = (block * job.in_channels + inputs.first) * taps;
      void* const target = static_cast<char*>(job.weight.data) + first * size_of(job.weight.type);
      kernels.write(job.weight.type, row, {target, 0});
    }
  }
}

}  // namespace

void run_derivation(const StripKernels& kernels, const pass::Derivation& derivation,
                    const Context& context) {
  if (derivation.bias != nullptr) derive_bias(derivation);
  if (derivation.weight.data == nullptr) return;
  // A block reads and writes runs of several cache lines.
  const int64_t kernel_size = derivation.kernel_size;
  const Partition inputs(derivation.in_channels,
                         derivation.is_transposed ? 64 : region_floats / kernel_size);
  const Partition outputs(derivation.out_channels,
                          4 * region_floats / (inputs.part_size() * kernel_size));
  const int64_t cycles = inputs.part_size() * outputs.part_size() * kernel_size;
  run_tasks(context, outputs.count() * inputs.count(), cycles, [&](int64_t index) {
    derive_block(kernels, derivation, outputs[index / inputs.count()],
                 inputs[index % inputs.count()]);
  });
}

}  // namespace atrous::cpu
