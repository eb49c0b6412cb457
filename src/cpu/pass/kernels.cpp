#include <algorithm>
#include <vector>

#include "cpu/elements.hpp"
#include "cpu/pass/derive.hpp"
#include "cpu/pass/evaluator.hpp"
#include "cpu/pass/measure.hpp"
#include "pass_kernels.hpp"
#include "pass_taps.hpp"

namespace atrous::cpu {
namespace {

/// The values that a region of results reads: `stride` for each, and `halo` more.
struct Window {
  int64_t first;
  int64_t stride;
  int64_t halo;

  /// Long enough that working out the halo twice costs little.
  [[nodiscard]] Regions regions(const pass::Values& values, int64_t length) const {
    const int64_t longest = std::max(region_floats, 8 * halo) / stride;
    return Regions::along_rows(values.batch, values.channels, length, std::max(longest, max_lanes));
  }
  [[nodiscard]] Region of(Region results) const {
    results.positions = {first + results.positions.first * stride,
                         (results.positions.size - 1) * stride + halo + 1};
    return results;
  }
  /// Where `split` puts the value that lies `distance` after a result's first.
  [[nodiscard]] int64_t offset(int64_t distance, int64_t pitch) const {
    return distance % stride * pitch + distance / stride;
  }
  /// Lays out a row of the window so that neighbouring results read neighbouring values.
  [[nodiscard]] Strip split(const StripKernels& kernels, Strip window, int64_t row) const {
    float* const values = window.data + row * window.pitch;
    if (stride == 1) return {values, 0, 1, window.length};
    const Strip phases = take_strip(Buffer::phases, stride, ceil_div(window.length, stride));
    kernels.split_phases(values, window.length, phases);
    return phases;
  }
};

class CpuPassKernels final : public PassKernels {
 public:
  explicit CpuPassKernels(const StripKernels& kernels) : kernels_(kernels) {}

  void map(const pass::Map& map, const Context& context) const override {
    const pass::Values& values = map.values;
    const pass::Spread& spread = map.spread;
    const Evaluator evaluator(kernels_, values, map.merge);
    const Window window{spread.first, spread.stride, (spread.phases - 1) * spread.spacing};
    window.regions(values, spread.length).for_each(context, spread.stride, [&](Region region) {
      const Strip strip = evaluator.evaluate(window.of(region), spread.padding);
      if (spread.stride == 1 && spread.phases == 1) {
        return kernels_.write(values.type, strip, region.of(map.result, values.type));
      }
      for (int64_t row = 0; row < strip.rows; ++row) {
        const Strip phases = window.split(kernels_, strip, row);
        Region target = region;
        target.channels.first += row;
        for (int64_t phase = 0; phase < spread.phases; ++phase) {
          float* const first = phases.data + window.offset(phase * spread.spacing, phases.pitch);
          kernels_.write(values.type, {first, 0, 1, region.positions.size},
                         target.of(map.result, values.type));
          target.channels.first += values.channels;
        }
      }
    });
  }

  void filter(const pass::Filter& whole, const Context& context) const override {
    const pass::Filter filter = without_idle_taps(whole);
    const pass::Values& values = filter.values;
    const int64_t taps = filter.kernel_size;
    const Evaluator evaluator(kernels_, values);
    const Window window{filter.first, filter.stride, (taps - 1) * filter.dilation};
    window.regions(values, filter.length).for_each(context, 1 + taps / 8, [&](Region region) {
      thread_local std::vector<int64_t> offsets;
      offsets.resize(taps);
      const Strip strip = evaluator.evaluate(window.of(region));
      const Strip sums = take_strip(Buffer::result, strip.rows, region.positions.size);
      const Strip weights = take_strip(Buffer::operand, strip.rows, taps);
      const Region filters{0, region.channels, {0, taps}};
      kernels_.read(
          filter.weight.type,
          filters.of(Signal{filter.weight.data, 0, whole.kernel_size}, filter.weight.type),
          weights);
      for (int64_t row = 0; row < strip.rows; ++row) {
        const Strip phases = window.split(kernels_, strip, row);
        for (int64_t tap = 0; row == 0 && tap < taps; ++tap) {
          offsets[tap] = window.offset(tap * filter.dilation, phases.pitch);
        }
        const float bias = read_or(filter.bias, region.channels.first + row, 0);
        kernels_.filter_row({weights.data + row * weights.pitch, offsets.data(), taps, bias},
                            phases.data, sums.length, sums.data + row * sums.pitch);
      }
      evaluator.apply(filter.after, filter.length, region, sums);
      kernels_.write(values.type, sums, region.of(filter.result, values.type));
    });
  }

  void softmax(const pass::Softmax& softmax, const Context& context) const override {
    const pass::Values& values = softmax.values;
    const Evaluator evaluator(kernels_, values);
    const Regions regions = Regions::across_rows(values.batch, values.channels, values.length);
    regions.for_each(context, 2, [&](const Region& region) {
      const Strip strip = evaluator.evaluate(region);
      kernels_.softmax(softmax.is_log, strip);
      kernels_.write(values.type, strip, region.of(softmax.result, values.type));
    });
  }

  void derive(std::span<const pass::Derivation> derivations,
              const Context& context) const override {
    for (const pass::Derivation& one : derivations) run_derivation(kernels_, one, context);
  }

  [[nodiscard]] std::size_t workspace_bytes(const pass::Measure& measure) const override {
    return measure_workspace_bytes(measure);
  }

  void measure(const pass::Measure& measure, const Context& context) const override {
    run_measure(kernels_, measure, context);
  }

 private:
  const StripKernels& kernels_;
};

}  // namespace

const PassKernels& pass_kernels([[maybe_unused]] Backend backend) {
  static const CpuPassKernels portable(portable_strip_kernels);
#ifdef __x86_64__
  static const CpuPassKernels avx2(avx2_strip_kernels);
  static const CpuPassKernels avx512(avx512_strip_kernels);
  if (backend != Backend::cpu_portable) return backend == Backend::cpu_avx2 ? avx2 : avx512;
#endif
  return portable;
}

}  // namespace atrous::cpu
