#include "kernels.hpp"

#include <optional>
#include <utility>

#include "cpu/forward.hpp"
#include "cpu/input_gradient.hpp"
#include "cpu/instruction_sets.hpp"
#include "cpu/parallel.hpp"
#include "cpu/source_kernels.hpp"
#include "cpu/spectral_weight_gradient.hpp"
#include "cpu/statistics.hpp"
#include "cpu/weight_gradient.hpp"

namespace atrous::cpu {
namespace {

class CpuKernels final : public Kernels {
 public:
  explicit CpuKernels(const Microkernels& micro, std::optional<pass::Derivation> source = {})
      : micro_(micro), source_(source) {}

  [[nodiscard]] std::size_t forward_workspace_bytes(const Problem& problem,
                                                    const Context& /*context*/) const override {
    return cpu::forward_workspace_bytes(micro_, problem);
  }

  void forward(const Problem& problem, const ForwardArgs& args,
               const Context& context) const override {
    cpu::forward(micro_, problem, args,
                 source_.value_or(plain_source(problem, args.weight, args.bias)), context);
  }

  [[nodiscard]] std::size_t conv_gradients_workspace_bytes(
      const Problem& problem, const ConvGradientArgs& args,
      const Context& /*context*/) const override {
    return run_gradients(problem, args, nullptr);
  }

  void conv_gradients(const Problem& problem, const ConvGradientArgs& args,
                      const Context& context) const override {
    run_gradients(problem, args, &context);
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
  /// Returns the workspace that they share. Without a context it only measures that.
  std::size_t run_gradients(const Problem& problem, ConvGradientArgs args,
                            const Context* context) const {
    void* const workspace = context == nullptr ? nullptr : context->workspace;
    const auto run = [&](const auto& gradient) {
      if (context != nullptr) gradient.run(*context);
    };
    const pass::Derivation source = source_.value_or(plain_source(problem, args.weight));
    args.weight = source.source;
    const ConvJob forth = forward_job(micro_, problem, source, args.x, args.saved_norm);
    const ConvJob back = input_gradient_job(micro_, problem, source, args.dy);
    WorkspaceCarver for_spectra(workspace);
    WorkspaceCarver for_weights(workspace);
    WorkspaceCarver for_bias(workspace);
    WorkspaceCarver for_input(workspace);
    // The direct form sums the bias on its way. The other two take the weights from it.
    if (source.is_transposed) {
      // Its weights lie in the order of the input gradient's convolution, so x and dy change roles.
      run(WeightGradient(back, forth.input, std::exchange(args.dweight, {}), {}, for_weights));
    } else if (const auto plan = args.dweight.data ? plan_spectral_gradient(forth) : std::nullopt) {
      const MutableArray dweight = std::exchange(args.dweight, {});
      const SpectralWeightGradient spectral(forth, back.input, *plan, for_spectra);
      if (context == nullptr || !spectral.run(dweight, *context)) {
        run(WeightGradient(forth, back.input, dweight, {}, for_weights));
      }
    }
    run(WeightGradient(forth, back.input, args.dweight, args.dbias, for_bias));
    run(InputGradient(back, problem, args, for_input));
    return std::max({for_spectra.used(), for_weights.used(), for_bias.used(), for_input.used()});
  }

  const Microkernels& micro_;
  std::optional<pass::Derivation> source_;
};

template <Backend backend>
const Kernels* kernels_of() {
  const Microkernels* micro = find_microkernels(backend);
  if (micro == nullptr) return nullptr;
  static const CpuKernels kernels(*micro);
  return &kernels;
}

}  // namespace

bool should_read_source(const pass::Derivation& derivation, int64_t positions) {
  if (derivation.period == 1) return !derivation.is_transposed;
  if (derivation.kernel_size > max_phased_filter) return false;
  // On many positions, longer filters need the spectral form, and uneven ones bfloat16's pairs.
  constexpr int64_t max_phase_taps = 4;
  constexpr int64_t few_positions = 1024;
  const bool loses_nothing =
      derivation.phases == derivation.period && derivation.taps <= max_phase_taps;
  return loses_nothing || positions <= few_positions;
}

std::unique_ptr<const Kernels> source_kernels(Backend backend, const pass::Derivation& derivation) {
  return std::make_unique<CpuKernels>(*find_microkernels(backend), derivation);
}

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
