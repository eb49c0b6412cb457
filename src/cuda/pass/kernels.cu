#include "cuda/pass/columns.cuh"
#include "cuda/pass/derive.cuh"
#include "cuda/pass/filter.cuh"
#include "cuda/pass/map.cuh"
#include "cuda/pass/measure.cuh"
#include "pass_kernels.hpp"

namespace atrous::cuda {
namespace passes {
namespace {

class GpuPassKernels final : public PassKernels {
 public:
  explicit GpuPassKernels(Backend backend) : backend_(backend) {}

  void map(const pass::Map& map, const Context& context) const override {
    launch_map(map, backend_, context);
  }
  void filter(const pass::Filter& filter, const Context& context) const override {
    launch_filter(filter, backend_, context);
  }
  void softmax(const pass::Softmax& softmax, const Context& context) const override {
    launch_columns<softmax_kernel, Exponentials>(softmax, backend_, context);
  }
  void derive(std::span<const pass::Derivation> derivations,
              const Context& context) const override {
    launch_derive(derivations, backend_, context);
  }

  [[nodiscard]] std::size_t workspace_bytes(const pass::Measure& measure) const override {
    if (measure.statistics == pass::Statistics::position) return 0;
    return measure_workspace_bytes(measure);
  }
  void measure(const pass::Measure& measure, const Context& context) const override {
    if (measure.statistics == pass::Statistics::position) {
      launch_columns<position_moments_kernel, Powers>(measure, backend_, context);
    } else {
      launch_measure(measure, backend_, context);
    }
  }

 private:
  Backend backend_;
};

}  // namespace
}  // namespace passes

const PassKernels& pass_kernels(Backend backend) {
  static const passes::GpuPassKernels wgmma(Backend::cuda_wgmma);
  static const passes::GpuPassKernels mma(Backend::cuda_mma);
  return backend == Backend::cuda_wgmma ? wgmma : mma;
}

}  // namespace atrous::cuda
