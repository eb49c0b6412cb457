#include "cpu/input_gradient.hpp"

#include "cpu/elements.hpp"
#include "cpu/parallel.hpp"

namespace atrous::cpu {

InputGradient::InputGradient(const ConvJob& job, const Problem& problem,
                             const ConvGradientArgs& args, WorkspaceCarver& carver)
    : micro_(job.micro),
      problem_(problem),
      args_(args),
      finishes_dx_(args.wants_statistics_gradient(problem)),
      sums_for_norm_(args.wants_norm_sums(problem)),
      wanted_(sums_for_norm_ || args.dx.data != nullptr),
      convolution_(job),
      workspace_(carver.take<float>(wanted_ ? convolution_.workspace_floats() : 0)),
      partial_sums_(problem.in_channels, sums_for_norm_ ? convolution_.tile_count() : 0, carver),
      mean_gradients_(carver.take<float>(2 * problem.in_channels)) {}

void InputGradient::run(const Context& context) const {
  if (!wanted_) return;
  const DataType type = problem_.type;
  const ConvInput input = forward_input(problem_, args_.x, args_.saved_norm);
  const auto epilogue = [&](int64_t tile_index, const Tile& tile, int64_t first,
                            const ChannelSums& sums) {
    for (int64_t channel = first; channel < first + sums.channels; ++channel) {
      const SumPair norm_sums = micro_.finish_gradient(
          tile.shape(type), sums.data + (channel - first) * sums.channel_stride,
          {.prologue = input.prologue(channel),
           .x = tile.of(args_.x, type, channel),
           .addend = tile.of(args_.dx_addend, type, channel),
           .dx = tile.of(args_.dx, type, channel)});
      if (sums_for_norm_) partial_sums_.set(channel, tile_index, norm_sums);
    }
  };
  convolution_.run(
      args_.weight, workspace_,
      {std::cref(epilogue),
       {args_.x, args_.dx_addend.data == args_.dy.data ? Signal{} : args_.dx_addend, args_.dx}},
      context);
  if (sums_for_norm_) finish_norm(context);
}

void InputGradient::finish_norm(const Context& context) const {
  const int64_t channels = problem_.in_channels;
  const auto count = static_cast<double>(std::max<int64_t>(problem_.batch, 1) * problem_.length);
  for (int64_t channel = 0; channel < channels; ++channel) {
    const SumPair total = partial_sums_.total(channel);
    const double dbeta = total.first;
    const double dgamma =
        problem_.batch == 0 ? 0 : total.second * args_.saved_norm[channel].inv_std;
    write(args_.dbeta, channel, dbeta);
    write(args_.dgamma, channel, dgamma);
    mean_gradients_[channel] = static_cast<float>(dbeta / count);
    mean_gradients_[channels + channel] = static_cast<float>(dgamma / count);
  }
  if (finishes_dx_) {
    add_statistics_gradient(micro_, problem_,
                            {args_.x, args_.saved_norm, mean_gradients_, args_.dx}, context);
  }
}

void add_statistics_gradient(const Microkernels& micro, const Problem& problem,
                             const StatisticsGradientArgs& args, const Context& context) {
  const DataType type = problem.type;
  const auto correct = [&](int64_t channel, int64_t /*index*/, Tile tile) {
    const ChannelNorm& norm = args.saved_norm[channel];
    const float mean_dbeta = args.mean_gradients[channel];
    const float mean_dgamma = args.mean_gradients[problem.in_channels + channel];
    micro.statistics_gradient(
        tile.shape(type),
        {norm.mean, norm.scale * mean_dbeta, norm.scale * mean_dgamma * norm.inv_std},
        tile.of(args.x, type, channel), tile.of(args.dx, type, channel));
  };
  for_each_patch(context, problem.in_channels, elementwise_tiling(problem.batch, problem.length),
                 correct);
}

}  // namespace atrous::cpu
