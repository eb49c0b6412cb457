// Runs training's jobs, for both back ends.
#include "cuda/pass/steps.cuh"
#include "cuda/pointwise/statistics.cuh"
#include "cuda/training/derivation_gradient.cuh"
#include "cuda/training/lanes.cuh"
#include "training/jobs.hpp"

namespace atrous::cuda {
namespace {

using passes::await_and_release;
using passes::launch_pass;

constexpr int block_warps = 8;
constexpr int block_threads = 32 * block_warps;

template <class Job>
struct RowLaunch {
  Job job;
  int segments;
  Divisor taps;
  Divisor row_segments;
  Divisor channels;
};

/// A warp takes a segment. They go backwards, as the previous kernel left the end in the L2 cache.
template <class Job>
__global__ void __launch_bounds__(block_threads)
    row_kernel(const __grid_constant__ RowLaunch<Job> launch) {
  await_and_release();
  const int index = launch.segments - 1 - static_cast<int>(blockIdx.x) * block_warps - warp_index();
  if (index < 0) return;
  const auto [stretch, tap] = launch.taps.divide(index);
  const auto [row, segment] = launch.row_segments.divide(stretch);
  const auto [sample, channel] = launch.channels.divide(row);
  launch.job.template run<WarpLanes>({sample, channel, tap, segment});
}

template <class Job>
__global__ void __launch_bounds__(block_threads) item_kernel(const __grid_constant__ Job job) {
  await_and_release();
  const std::int64_t item = std::int64_t{blockIdx.x} * block_threads + threadIdx.x;
  if (item < job.items) job.template run<Scalars>(item);
}

/// An item takes a warp, or a whole block if it has many terms.
constexpr bool takes_block(std::int64_t terms) { return terms > block_threads; }

template <class Job>
__global__ void __launch_bounds__(block_threads) sum_kernel(const __grid_constant__ Job job) {
  await_and_release();
  const int team = takes_block(job.terms) ? block_threads : 32;
  const int member = static_cast<int>(threadIdx.x) & (team - 1);
  const std::int64_t item =
      team == 32 ? std::int64_t{blockIdx.x} * block_warps + warp_index() : blockIdx.x;
  if (item >= job.items) return;
  double2 total{0, 0};
#pragma unroll 4
  for (std::int64_t index = member; index < job.terms; index += team) {
    const training::Totals term = job.template term<Scalars>(item, index);
    total = {total.x + term.first, total.y + term.second};
  }
  total = team == 32 ? double2{sum_over_lanes(total.x), sum_over_lanes(total.y)}
                     : sum_over_block<block_warps>(total);
  if (member == 0) job.template finish<Scalars>(item, {total.x, total.y});
}

class GpuJobRunner final : public training::JobRunner {
 public:
  explicit GpuJobRunner(Backend backend) : backend_(backend) {}

  void run(const training::RowJob& job, const Context& context) const override {
    std::visit([&](const auto& own) { run_rows(own, context); }, job);
  }
  void run(const training::ItemJob& job, const Context& context) const override {
    std::visit([&](const auto& own) { run_items(own, context); }, job);
  }

 private:
  template <class Job>
  void run_rows(const Job& job, const Context& context) const {
    const training::Extent& extent = job.extent;
    if (extent.segments() > std::numeric_limits<int>::max() / 2) {
      throw Error("the tensor is too large");
    }
    const auto divisor = [](std::int64_t value) { return Divisor(static_cast<int>(value)); };
    launch_pass<row_kernel<Job>>(
        {ceil_div(extent.segments(), block_warps), block_threads}, backend_, context,
        RowLaunch<Job>{job, static_cast<int>(extent.segments()), divisor(extent.taps),
                       divisor(extent.row_segments()), divisor(extent.channels)});
  }

  template <class Job>
  void run_items(const Job& job, const Context& context) const {
    if constexpr (training::SumsTerms<Job>) {
      const int block_items = takes_block(job.terms) ? 1 : block_warps;
      launch_pass<sum_kernel<Job>>({ceil_div(job.items, block_items), block_threads}, backend_,
                                   context, job);
    } else {
      launch_pass<item_kernel<Job>>({ceil_div(job.items, block_threads), block_threads}, backend_,
                                    context, job);
    }
  }

  void run_items(const training::DerivationGradient& job, const Context& context) const {
    launch_derivation_gradient(job, backend_, context);
  }

  Backend backend_;
};

}  // namespace

const training::JobRunner& job_runner(Backend backend) {
  static const GpuJobRunner wgmma(Backend::cuda_wgmma);
  static const GpuJobRunner mma(Backend::cuda_mma);
  return backend == Backend::cuda_wgmma ? wgmma : mma;
}

}  // namespace atrous::cuda
