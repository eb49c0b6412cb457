// Which of the narrow training kernels a pass launches, on what workspace.
#include "cuda/core/launch.cuh"
#include "cuda/entry_points.hpp"
#include "cuda/narrow/forward.cuh"
#include "cuda/narrow/prepare.cuh"
#include "cuda/narrow/totals.cuh"
#include "plan/workspace.hpp"

namespace atrous::cuda::sm90 {
namespace {

using namespace narrows;

struct Target {
  static constexpr bool is_hopper = true;
};

Tiling tiling_of(const Problem& problem, Direction direction) {
  const plan::Machine machine{true, device_attribute(cudaDevAttrMultiProcessorCount), shared_bytes};
  return {problem, direction, plan::steered(machine).multiprocessors};
}

Grid grid_of(const Tiling& tiling) { return {tiling.blocks, threads, tiling.bytes()}; }

Prepared take_prepared(WorkspaceCarver& carver, const Problem& problem) {
  return {carver.take<Terms>(1), carver.take<__half>(problem.kernel_size * tap_bytes / 2)};
}

struct ForwardWorkspace {
  ForwardWorkspace(const Problem& problem, const Context& context, void* base)
      : measuring(context) {
    WorkspaceCarver carver(base);
    prepared = take_prepared(carver, problem);
    moments = carver.take<double>(2 * problem.in_channels);
    measuring.workspace_bytes = sm90::forward_workspace_bytes(problem, context);
    measuring.workspace =
        carver.take<std::byte>(static_cast<std::int64_t>(measuring.workspace_bytes));
    bytes = carver.used();
  }

  Prepared prepared{};
  double* moments;
  Context measuring;
  std::size_t bytes;
};

struct BackwardWorkspace {
  BackwardWorkspace(const Problem& problem, void* base)
      : tiling(tiling_of(problem, Direction::backward)) {
    WorkspaceCarver carver(base);
    prepared = take_prepared(carver, problem);
    largest = carver.take<float>(std::int64_t{channels} * largest_parts);
    channel_shares = carver.take<ChannelShare>(std::int64_t{channels} * tiling.blocks);
    weight_shares = carver.take<float4>(std::int64_t{weight_places()} * tiling.blocks);
    bytes = carver.used();
  }

  [[nodiscard]] int weight_places() const { return tiling.pairs() * WeightPlace::pair_places; }

  Tiling tiling;
  Prepared prepared{};
  float* largest;
  ChannelShare* channel_shares;
  float4* weight_shares;
  std::size_t bytes;
};

void launch_backward(const BackwardJob& job, const Context& context) {
  const Grid grid = grid_of(job.tiling);
  const int pairs = job.tiling.pairs();
  static_assert(max_paired_taps == 2 * 6 && max_taps == 2 * 3 * 7);
  if (pairs <= 6) return launch<Target, backward_kernel<Target, 1, 6>>(grid, context, job);
  if (pairs <= 11) return launch<Target, backward_kernel<Target, 1, 11>>(grid, context, job);
  launch<Target, backward_kernel<Target, 3, 7>>(grid, context, job);
}

void prepare_backward(const Problem& problem, const Backward& job,
                      const BackwardWorkspace& workspace, const Context& context) {
  BackwardPreparation work{problem, job, workspace.largest, largest_parts, workspace.prepared};
  if (job.owed.knows_largest) {
    work.largest = job.owed.handover->largest;
    work.parts = 1;
  } else {
    const int sample_tiles = ceil_div(workspace.tiling.length, tile_positions);
    launch<Target, largest_kernel<Target>>(
        {largest_parts, threads}, context,
        LargestJob{Rows(job.args.dy), static_cast<int>(problem.out_channels),
                   workspace.tiling.length, Divisor(sample_tiles),
                   static_cast<int>(problem.batch) * sample_tiles, workspace.largest});
  }
  launch<Target, prepare_backward_kernel<Target>>({channels, threads}, context, work);
}

class NarrowKernels final : public narrow::Kernels {
 public:
  int parts(const Problem& problem) const override {
    return tiling_of(problem, Direction::forward).blocks;
  }

  std::size_t workspace_bytes(const Problem& problem, Direction direction,
                              const Context& context) const override {
    return direction == Direction::forward ? ForwardWorkspace(problem, context, nullptr).bytes
                                           : BackwardWorkspace(problem, nullptr).bytes;
  }

  void forward(const Problem& problem, const Forward& job, const Context& context) const override {
    const ForwardWorkspace workspace(problem, context, context.workspace);
    const Tiling tiling = tiling_of(problem, Direction::forward);
    if (job.x_sums.data == nullptr) {
      kernels().batch_moments(problem, job.args.x, workspace.moments, workspace.measuring);
    }
    launch<Target, prepare_forward_kernel<Target>>(
        {channels, threads}, context,
        ForwardPreparation{problem, job, workspace.moments, workspace.prepared});
    launch<Target, forward_kernel<Target>>(
        grid_of(tiling), context,
        ForwardJob{.tiling = tiling,
                   .in_channels = static_cast<int>(problem.in_channels),
                   .out_channels = static_cast<int>(problem.out_channels),
                   .activation = problem.pre,
                   .x = Rows(job.args.x),
                   .residual = Rows(job.args.residual),
                   .y = Rows(job.args.y),
                   .prepared = workspace.prepared,
                   .y_sums = job.y_sums});
  }

  void backward(const Problem& problem, const Backward& job,
                const Context& context) const override {
    const BackwardWorkspace workspace(problem, context.workspace);
    const bool wants_weights = job.args.dweight.data != nullptr;
    prepare_backward(problem, job, workspace, context);
    const BackwardJob work{.tiling = workspace.tiling,
                           .in_channels = static_cast<int>(problem.in_channels),
                           .out_channels = static_cast<int>(problem.out_channels),
                           .activation = problem.pre,
                           .dy = Rows(job.args.dy),
                           .y = Rows(job.owed.y),
                           .whole_dy = Rows(job.whole_dy),
                           .x = Rows(job.args.x),
                           .addend = Rows(job.args.dx_addend),
                           .dx = Rows(job.args.dx),
                           .prepared = workspace.prepared,
                           .weight_shares = wants_weights ? workspace.weight_shares : nullptr,
                           .channel_shares = workspace.channel_shares};
    launch_backward(work, context);
    launch<Target, totals_kernel<Target>>(
        {channel_blocks + (wants_weights ? workspace.weight_places() / 32 : 0), threads}, context,
        TotalsJob{problem, workspace.tiling.blocks, workspace.channel_shares,
                  workspace.weight_shares, workspace.prepared.terms, job});
  }
};

}  // namespace

const narrow::Kernels& narrow_kernels() {
  static const NarrowKernels kernels;
  return kernels;
}

}  // namespace atrous::cuda::sm90
