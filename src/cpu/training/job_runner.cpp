#include "cpu/elements.hpp"
#include "cpu/parallel.hpp"
#include "cpu/training/row_kernels.hpp"

namespace atrous::cpu {
namespace {

struct Scalars {
  static float read(Array array, int64_t index, float absent) {
    return read_or(array, index, absent);
  }
  static void write(MutableArray array, int64_t index, double value) {
    cpu::write(array, index, value);
  }
};

/// A task is a run of a row's segments, with all their taps.
template <class Job>
void run_rows(RowKernel<Job> kernel, const Job& job, const Context& context) {
  constexpr int64_t task_segments = 8;
  const training::Extent& extent = job.extent;
  const Partition runs(extent.row_segments(), task_segments);
  int64_t cycles = ceil_div(extent.length, runs.count()) * extent.taps;
  if constexpr (requires { job.tensors; }) cycles = job.tensors[0].row_length;
  run_tasks(context, extent.batch * extent.channels * runs.count(), cycles, [&](int64_t index) {
    const int64_t row = index / runs.count();
    const Range run = runs[index % runs.count()];
    training::Place place{row / extent.channels, row % extent.channels, 0, 0};
    for (place.segment = run.first; place.segment < run.end(); ++place.segment) {
      for (place.tap = 0; place.tap < extent.taps; ++place.tap) kernel.run(job, place);
    }
  });
}

template <class Job>
void run_items(const Job& job, const Context& context) {
  constexpr int64_t item_cycles = 8;
  if constexpr (training::SumsTerms<Job>) {
    run_tasks(context, job.items, item_cycles * job.terms, [&](int64_t item) {
      training::Totals totals{};
      for (int64_t index = 0; index < job.terms; ++index) {
        const training::Totals term = job.template term<Scalars>(item, index);
        totals = {totals.first + term.first, totals.second + term.second};
      }
      job.template finish<Scalars>(item, totals);
    });
  } else {
    run_tasks(context, job.items, item_cycles,
              [&](int64_t item) { job.template run<Scalars>(item); });
  }
}

class CpuJobRunner final : public training::JobRunner {
 public:
  explicit CpuJobRunner(const RowKernels& kernels) : kernels_(kernels) {}

  void run(const training::RowJob& job, const Context& context) const override {
    std::visit([&]<class Job>(const Job& own) { run_rows<Job>(kernels_, own, context); }, job);
  }
  void run(const training::ItemJob& job, const Context& context) const override {
    std::visit([&](const auto& own) { run_items(own, context); }, job);
  }

 private:
  const RowKernels& kernels_;
};

}  // namespace

const training::JobRunner& job_runner([[maybe_unused]] Backend backend) {
  static const CpuJobRunner portable(portable_row_kernels);
#ifdef __x86_64__
  static const CpuJobRunner avx2(avx2_row_kernels);
  static const CpuJobRunner avx512(avx512_row_kernels);
  if (backend != Backend::cpu_portable) return backend == Backend::cpu_avx2 ? avx2 : avx512;
#endif
  return portable;
}

}  // namespace atrous::cpu
