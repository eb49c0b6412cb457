#include "cpu/forward.hpp"

#include "cpu/convolution.hpp"
#include "cpu/elements.hpp"
#include "cpu/statistics.hpp"
#include "pass_terms.hpp"

namespace atrous::cpu {
namespace {

/// Each output is its sum times a scale, plus a shift.
void fill_terms(const pass::Derivation& source, int64_t outputs, float* scales, float* shifts) {
  const LayerWeights& norm = source.norm;
  const bool has_norm = norm.running_mean.data != nullptr || norm.running_var.data != nullptr ||
                        norm.gamma.data != nullptr || norm.beta.data != nullptr;
  for (int64_t output = 0; output < source.out_channels; ++output) {
    const pass::Terms terms =
        has_norm ? pass::running_terms(norm, source.eps, output, read_or) : pass::Terms{0, 1, 0};
    scales[output] = terms.scale;
    shifts[output] =
        (read_or(source.source_bias, output, 0) - terms.mean) * terms.scale + terms.shift;
  }
  for (int64_t phase = source.out_channels; phase < outputs; phase += source.out_channels) {
    std::copy_n(scales, source.out_channels, scales + phase);
    std::copy_n(shifts, source.out_channels, shifts + phase);
  }
}

}  // namespace

std::size_t forward_workspace_bytes(const Microkernels& micro, const Problem& problem) {
  WorkspaceCarver carver;
  const Statistics statistics(micro, problem, carver);
  carver.take<float>(2 * problem.out_channels);
  const Convolution convolution(forward_job(micro, problem, plain_source(problem), {}, nullptr));
  carver.take<float>(convolution.workspace_floats());
  return carver.used();
}

void forward(const Microkernels& micro, const Problem& problem, const ForwardArgs& args,
             const pass::Derivation& source, const Context& context) {
  WorkspaceCarver carver(context.workspace);
  const ChannelNorm* norm = Statistics(micro, problem, carver).prepare_norm(args, context);
  float* const scales = carver.take<float>(2 * problem.out_channels);
  float* const shifts = scales + problem.out_channels;
  fill_terms(source, problem.out_channels, scales, shifts);

  const DataType type = problem.type;
  const auto finish = [&](int64_t /*tile_index*/, const Tile& tile, int64_t first,
                          const ChannelSums& sums) {
    micro.finish_forward(tile.shape(type), sums,
                         {.scales = scales + first,
                          .shifts = shifts + first,
                          .mid = problem.mid,
                          .post = problem.post,
                          .residual = tile.of(args.residual, type, first),
                          .y = tile.of(args.y, type, first),
                          .residual_channel_stride = args.residual.channel_stride,
                          .y_channel_stride = args.y.channel_stride});
  };
  const Signal residual = args.residual.data == args.x.data ? Signal{} : args.residual;
  const Convolution convolution(forward_job(micro, problem, source, args.x, norm));
  convolution.run(source.source, carver.take<float>(convolution.workspace_floats()),
                  {std::cref(finish), {residual, args.y}}, context);
}

}  // namespace atrous::cpu
