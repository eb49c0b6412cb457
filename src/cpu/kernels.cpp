#include "kernels.hpp"

#include "cpu/convolution.hpp"
#include "cpu/elements.hpp"
#include "cpu/input_gradient.hpp"
#include "cpu/instruction_sets.hpp"
#include "cpu/parallel.hpp"
#include "cpu/statistics.hpp"
#include "cpu/weight_gradient.hpp"

namespace atrous::cpu {
namespace {

/// Null if the array is absent.
const float* as_floats(Array array, int64_t count, WorkspaceCarver& carver) {
  float* const copy = carver.take<float>(count);
  if (array.data == nullptr || array.type == DataType::f32)
    return static_cast<const float*>(array.data);
  for (int64_t i = 0; i < count; ++i) copy[i] = read(array, i);
  return copy;
}

class CpuKernels final : public Kernels {
 public:
  explicit CpuKernels(const Microkernels& micro) : micro_(micro) {}

  [[nodiscard]] std::size_t forward_workspace_bytes(const Problem& problem,
                                                    const Context& /*context*/) const override {
    WorkspaceCarver carver;
    const Statistics statistics(micro_, problem, carver);
    carver.take<float>(problem.out_channels);
    carver.take<float>(Convolution::forward(micro_, problem, {}, nullptr).workspace_floats());
    return carver.used();
  }

  void forward(const Problem& problem, const ForwardArgs& args,
               const Context& context) const override {
    WorkspaceCarver carver(context.workspace);
    const ChannelNorm* norm = Statistics(micro_, problem, carver).prepare_norm(args, context);
    const DataType type = problem.type;
    const float* const biases = as_floats(args.bias, problem.out_channels, carver);
    const auto epilogue = [&](int64_t /*tile_index*/, const Tile& tile, int64_t first,
                              const ChannelSums& sums) {
      micro_.finish_forward(tile.shape(type), sums,
                            {.biases = biases == nullptr ? nullptr : biases + first,
                             .mid = problem.mid,
                             .post = problem.post,
                             .residual = tile.of(args.residual, type, first),
                             .y = tile.of(args.y, type, first),
                             .residual_channel_stride = args.residual.channel_stride,
                             .y_channel_stride = args.y.channel_stride});
    };
    const Convolution convolution = Convolution::forward(micro_, problem, args.x, norm);
    convolution.run(args.weight, carver.take<float>(convolution.workspace_floats()),
                    {std::cref(epilogue),
                     {args.residual.data == args.x.data ? Signal{} : args.residual, args.y}},
                    context);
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
