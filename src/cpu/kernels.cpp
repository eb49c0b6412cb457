#include "kernels.hpp"

#include "cpu/forward.hpp"
#include "cpu/input_gradient.hpp"
#include "cpu/instruction_sets.hpp"
#include "cpu/parallel.hpp"
#include "cpu/statistics.hpp"
#include "cpu/weight_gradient.hpp"

namespace atrous::cpu {
namespace {

class CpuKernels final : public Kernels {
 public:
  explicit CpuKernels(const Microkernels& micro) : micro_(micro) {}

  [[nodiscard]] std::size_t forward_workspace_bytes(const Problem& problem,
                                                    const Context& /*context*/) const override {
    return cpu::forward_workspace_bytes(micro_, problem);
  }

  void forward(const Problem& problem, const ForwardArgs& args,
               const Context& context) const override {
    cpu::forward(micro_, problem, args, context);
  }

  [[nodiscard]] std::size_t conv_gradients_workspace_bytes(
      const Problem& problem, const ConvGradientArgs& args,
      const Context& /*context*/) const override {
    WorkspaceCarver for_weights;
    WorkspaceCarver for_input;
    const WeightGradient weights(micro_, problem, args, for_weights);
    const InputGradient input(micro_, problem, args, for_input);
    return std::max(for_weights.used(), for_input.used());
  }

  void conv_gradients(const Problem& problem, const ConvGradientArgs& args,
                      const Context& context) const override {
    WorkspaceCarver for_weights(context.workspace);
    WorkspaceCarver for_input(context.workspace);
    WeightGradient(micro_, problem, args, for_weights).run(context);
    InputGradient(micro_, problem, args, for_input).run(context);
  }

  void activation_gradient(const Problem& problem, Activation activation, ActivationEnd end,
                           Signal value, Signal gradient, MutableSignal result,
                           const Context& context) const override {
    const DataType type = problem.type;
    const auto mask = [&](int64_t channel, int64_t /*index*/, Tile tile) {
      micro_.activation_gradient(tile.shape(type), activation, end, tile.of(value, type, channel),
                                 tile.of(gradient, type, channel), tile.of(result, type, channel));
    };
    for_each_patch(context, problem.out_channels,
                   elementwise_tiling(problem.batch, problem.output_length()), mask);
  }

  void batch_moments(const Problem& problem, Signal x, double* moments,
                     const Context& context) const override {
    WorkspaceCarver carver(context.workspace);
    Statistics(micro_, problem, carver).measure(x, moments, context);
  }

  void add_statistics_gradient(const Problem& problem, const StatisticsGradientArgs& args,
                               const Context& context) const override {
    cpu::add_statistics_gradient(micro_, problem, args, context);
  }

 private:
  const Microkernels& micro_;
};

template <Backend backend>
const Kernels* kernels_of() {
  const Microkernels* micro = find_microkernels(backend);
  if (micro == nullptr) return nullptr;
  static const CpuKernels kernels(*micro);
  return &kernels;
}

}  // namespace

const Kernels* find_kernels(Backend backend) {
  switch (backend) {
    case Backend::cpu_portable:
      return kernels_of<Backend::cpu_portable>();
    case Backend::cpu_avx2:
      return kernels_of<Backend::cpu_avx2>();
    case Backend::cpu_avx512:
      return kernels_of<Backend::cpu_avx512>();
    default:
      return nullptr;
  }
}

}  // namespace atrous::cpu
