#include "engine_kernels.hpp"

#include <cstring>

#include "cpu/parallel.hpp"

namespace atrous::cpu {
namespace {

using engine::Overlay;

template <class Void>
Void* element(BasicSignal<Void> signal, DataType type, int64_t sample, int64_t channel,
              int64_t position) {
  return Tile{{sample, 1}, {position, 1}}.of(signal, type, channel).data;
}

void repeat(const void* value, DataType type, int64_t count, void* target) {
  const auto as = [&]<class T>(T /*type*/) {
    std::fill_n(static_cast<T*>(target), count, *static_cast<const T*>(value));
  };
  type == DataType::f32 ? as(float{}) : as(std::uint16_t{});
}

void overlay_row(const Overlay& job, const Overlay::Row& row, int64_t channel) {
  const int64_t size = size_of(job.type);
  const Range all{row.target_first, job.target_length};
  const Range known = intersect(all, {job.reference_first, job.reference_length});
  const Range patch = intersect(known, {row.patch_first, job.patch_length});
  const auto target = [&](int64_t position) {
    return element(job.target, job.type, row.target_sample, channel, position - all.first);
  };
  // No output depends on a halo beyond the reference, and zeros would rule out the spectral form.
  const bool repeats_ends = job.kind == Overlay::Kind::halo && known.size > 0;
  const auto fill = [&](int64_t first, int64_t end, int64_t nearest) {
    if (first >= end) return;
    if (repeats_ends) {
      repeat(element(job.reference, job.type, 0, channel, nearest - job.reference_first), job.type,
             end - first, target(first));
    } else {
      std::memset(target(first), job.filler(), (end - first) * size);
    }
  };
  const auto copy = [&](int64_t first, int64_t end, Signal from, int64_t sample, int64_t origin) {
    if (first >= end || from.data == nullptr) return;
    std::memcpy(target(first), element(from, job.type, sample, channel, first - origin),
                (end - first) * size);
  };
  fill(all.first, known.first, known.first);
  copy(known.first, patch.first, job.reference, 0, job.reference_first);
  copy(patch.first, patch.end(), job.patch, row.patch_sample, row.patch_first);
  copy(patch.end(), known.end(), job.reference, 0, job.reference_first);
  fill(known.end(), all.end(), known.end() - 1);
}

class CpuEngineKernels final : public EngineKernels {
 public:
  void upload(std::span<const std::byte> source, void* target,
              const Context& /*context*/) const override {
    std::ranges::copy(source, static_cast<std::byte*>(target));
  }

  void upload_changes(std::span<const engine::Change> source, engine::Change* target,
                      const Context& /*context*/) const override {
    std::ranges::copy(source, target);
  }

  void copy(std::span<const engine::Copy> copies, int64_t batch, DataType type,
            const Context& /*context*/) const override {
    for (const engine::Copy& copy : copies) {
      for (int64_t sample = 0; sample < batch; ++sample) {
        for (int64_t channel = 0; channel < copy.channels; ++channel) {
          std::memcpy(element(copy.target, type, sample, channel, 0),
                      element(copy.source, type, sample, channel, 0), copy.length * size_of(type));
        }
      }
    }
  }

  void overlay(const Overlay& job, const Context& context) const override {
    run_tasks(context, job.count, job.channels * job.target_length / 4, [&](int64_t sample) {
      const Overlay::Row row = job.row(sample);
      for (int64_t channel = 0; channel < job.channels; ++channel) overlay_row(job, row, channel);
    });
  }

  [[nodiscard]] std::optional<std::uint64_t> queue_of(const Context& /*context*/) const override {
    return 0;
  }
};

}  // namespace

const EngineKernels& engine_kernels() {
  static const CpuEngineKernels kernels;
  return kernels;
}

}  // namespace atrous::cpu
