#include "cuda/core/launch.cuh"
#include "cuda/wide/kernel.cuh"
#include "cuda/wide/pack.cuh"
#include "network_kernels.hpp"

namespace atrous::cuda::sm90 {
namespace {

struct Target {
  static constexpr bool is_hopper = true;
};

class HopperWideKernels final : public WideKernels {
 public:
  int multiprocessors(const Context& context) const override {
    return current_machine<Target>(context).multiprocessors;
  }

  void pack(std::span<const wide::Packing> packings, DataType type, std::byte* zeros,
            const Context& context) const override {
    using wides::PackJob;
    while (!packings.empty()) {
      PackJob job{.type = type, .zeros = zeros};
      std::int64_t blocks = 0;
      for (int i = 0; i < PackJob::max_layers && !packings.empty(); ++i) {
        job.layers[i] = packings.front();
        blocks += PackJob::blocks_of(packings.front());
        job.end_blocks[i] = static_cast<int>(blocks);
        packings = packings.subspan(1);
      }
      launch<Target, wides::pack_kernel<Target>>({blocks, PackJob::threads}, context, job);
    }
  }

  void run(const wide::Job& job, const Context& context) const override {
    if (!job.multiplies) {
      return launch<Target, wides::map_kernel<Target>>({job.tiles, 32 * wide::map_warps}, context,
                                                       job);
    }
    launch<Target, wides::layer_kernel<Target>>(
        {std::min(job.tiles, multiprocessors(context)), wides::layer_threads, wide::shared_bytes},
        context, job);
  }
};

}  // namespace

const WideKernels& wide_kernels() {
  static const HopperWideKernels kernels;
  return kernels;
}

}  // namespace atrous::cuda::sm90
