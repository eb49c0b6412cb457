#include "cpu/statistics.hpp"

#include <cmath>

#include "cpu/elements.hpp"
#include "cpu/parallel.hpp"
#include "norm_math.hpp"

namespace atrous::cpu {

SumPair PartialSums::total(int64_t channel) const {
  SumPair total{};
  for (int64_t tile = 0; tile < tiles_; ++tile) {
    total.first += sums_[tile * channels_ + channel].first;
    total.second += sums_[tile * channels_ + channel].second;
  }
  return total;
}

Statistics::Statistics(const Microkernels& micro, const Problem& problem, WorkspaceCarver& carver)
    : micro_(micro),
      problem_(problem),
      partial_sums_(problem.in_channels, elementwise_tiling(problem.batch, problem.length).count(),
                    carver),
      moments_(carver.take<double>(2 * problem.in_channels)),
      norm_(carver.take<ChannelNorm>(problem.in_channels)) {}

void Statistics::measure(Signal x, double* moments, const Context& context) const {
  const int64_t channels = problem_.in_channels;
  const DataType type = problem_.type;
  if (problem_.batch == 0) {
    std::fill_n(moments, 2 * channels, 0.0);
    return;
  }
  // Sums about one of the channel's own values do not cancel when |mean| >> std.
  const auto pivot = [&](int64_t channel) {
    const float first = read({x.data, type}, channel * x.channel_stride);
    return std::isfinite(first) ? first : 0;
  };
  for_each_patch(context, channels, elementwise_tiling(problem_.batch, problem_.length),
                 [&](int64_t channel, int64_t index, Tile tile) {
                   const Patch patch = tile.of(x, type, channel);
                   partial_sums_.set(channel, index,
                                     micro_.moments(tile.shape(type), patch, pivot(channel)));
                 });
  const auto count = static_cast<double>(problem_.batch * problem_.length);
  for (int64_t channel = 0; channel < channels; ++channel) {
    const SumPair total = partial_sums_.total(channel);
    const double offset = total.first / count;
    const double variance = total.second / count - offset * offset;
    moments[channel] = pivot(channel) + offset;
    moments[channels + channel] = variance < 0 ? 0 : variance;
  }
}

const ChannelNorm* Statistics::prepare_norm(const ForwardArgs& args, const Context& context) const {
  if (problem_.norm == Norm::none) return nullptr;
  const bool from_batch = problem_.norm == Norm::batch;
  if (!from_batch && args.running_mean.data == nullptr) return args.saved_norm;
  if (from_batch) {
    measure(args.x, moments_, context);
    update_running(args);
  }
  ChannelNorm* const norm = args.saved_norm == nullptr ? norm_ : args.saved_norm;
  const int64_t channels = problem_.in_channels;
  for (int64_t channel = 0; channel < channels; ++channel) {
    const double mean = from_batch ? moments_[channel] : read(args.running_mean, channel);
    double variance = from_batch ? moments_[channels + channel] : read(args.running_var, channel);
    if (from_batch && problem_.batch == 0) variance = 1;  // Keeps the table finite if eps is 0.
    norm[channel] = make_channel_norm(mean, variance, problem_.eps, read_or(args.gamma, channel, 1),
                                      read_or(args.beta, channel, 0));
  }
  return norm;
}

void Statistics::update_running(const ForwardArgs& args) const {
  if (args.batches_tracked != nullptr) ++*args.batches_tracked;
  if (args.running_mean.data == nullptr || problem_.batch == 0) return;
  const double momentum =
      args.momentum ? *args.momentum : 1 / static_cast<double>(*args.batches_tracked);
  const auto update = [&](MutableArray running, int64_t channel, double value) {
    write(running, channel, running_average(read(running, channel), value, momentum));
  };
  const int64_t channels = problem_.in_channels;
  for (int64_t channel = 0; channel < channels; ++channel) {
    update(args.running_mean, channel, moments_[channel]);
    update(args.running_var, channel,
           unbiased(moments_[channels + channel], problem_.batch * problem_.length));
  }
}

}  // namespace atrous::cpu
