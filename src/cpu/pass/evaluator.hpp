#pragma once

#include <cstdint>

#include "cpu/parallel.hpp"
#include "cpu/pass/strip_kernels.hpp"
#include "pass.hpp"

// A pass takes a tensor a region at a time, and applies each step to the whole region.
namespace atrous::cpu {

/// The floats of a region that stays in the first-level cache.
inline constexpr int64_t region_floats = 2048;

struct Region {
  int64_t sample;
  Range channels;
  Range positions;

  template <class Void>
  [[nodiscard]] BasicPatch<Void> of(BasicSignal<Void> signal, DataType type) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
    const int64_t offset =
        sample * signal.batch_stride + channels.first * signal.channel_stride + positions.first;
    return {static_cast<Byte*>(signal.data) + offset * size_of(type), signal.channel_stride};
  }
};

struct Regions {
  int64_t batch;
  Partition channels;
  Partition positions;

  /// Runs of up to `longest` positions, and more channels where those are short.
  static Regions along_rows(int64_t batch, int64_t channels, int64_t length,
                            int64_t longest = region_floats);
  /// All channels of some positions.
  static Regions across_rows(int64_t batch, int64_t channels, int64_t length);

  /// Runs task(region) for each. `cycles` is a value's rough cost.
  template <class Task>
  void for_each(const Context& context, int64_t cycles, const Task& task) const {
    const int64_t in_sample = channels.count() * positions.count();
    const int64_t size = channels.part_size() * padded_stride(positions.part_size());
    run_tasks(context, batch * in_sample, cycles * size, [&](int64_t index) {
      const int64_t within = index % in_sample;
      task(Region{index / in_sample, channels[within / positions.count()],
                  positions[within % positions.count()]});
    });
  }
};

/// The calling thread's buffers. A strip lasts until the next one is taken from its buffer.
enum class Buffer : std::uint8_t { values, result, phases, operand, count };
Strip take_strip(Buffer buffer, int64_t rows, int64_t length);

/// Works out regions of a pass's values.
class Evaluator {
 public:
  Evaluator(const StripKernels& kernels, const pass::Values& values, const pass::Merge& merge = {})
      : kernels_(kernels), values_(values), merge_(merge) {}

  /// The region may reach past the ends. The strip is in Buffer::values.
  [[nodiscard]] Strip evaluate(const Region& region,
                               pass::Padding padding = pass::Padding::zeros) const;

  /// Applies steps to a region of a tensor of the values' channels and `length` positions.
  void apply(const pass::Steps& steps, int64_t length, const Region& region, Strip strip) const;

 private:
  void evaluate_inside(const Region& region, Strip strip) const;
  void evaluate_outside(const Region& region, pass::Padding padding, Strip strip) const;
  void read_merged(const Region& region, Strip strip) const;
  void combine(const pass::Step& step, const Region& region, Strip strip) const;

  const StripKernels& kernels_;
  const pass::Values& values_;
  pass::Merge merge_;
};

}  // namespace atrous::cpu
