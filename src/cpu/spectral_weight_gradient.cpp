#include "cpu/spectral_weight_gradient.hpp"

#include <atomic>
#include <cmath>

#include "cpu/fourier_tree.hpp"
#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"

namespace atrous::cpu {
namespace {

// The way back gives a sum for every lag, of which the taps are the first. All share the rounding
// errors, so no tap may be much smaller, as with impulses, or a spike that no tap pairs with dy.
constexpr double max_lag_ratio = 16;

constexpr int64_t added_together = 4096;

}  // namespace

class SpectralWeightGradient::Task {
 public:
  Task(const SpectralWeightGradient& whole, Range outputs, Range channels);

  void add(Tile tile, bool is_first) const;
  /// Returns whether the sums are accurate.
  [[nodiscard]] bool transform_back(float* dweight) const;

 private:
  /// Calls transform(first value, index) for each segment of a window. Each group of channels
  /// has `most_segments_` indices.
  template <class Transform>
  void for_each_segment(const ConvInput& input, Tile window, Range channels, int64_t hops,
                        const Transform& transform) const;
  void multiply(int64_t frequency, int64_t segments, bool accumulate) const;
  [[nodiscard]] bool is_accurate(const float* magnitudes) const;

  const ConvJob& job_;
  const ConvInput& dy_;
  const Microkernels& micro_;
  int64_t length_;
  int64_t hop_;
  Range outputs_;
  Range channels_;
  int64_t groups_;  // Of the outputs.
  int64_t most_segments_;
  int64_t row_stride_;

  // From one frequency to the next:
  int64_t input_stride_;
  int64_t dy_stride_;
  int64_t sums_stride_;

  float* input_;       // [frequency][group of channels][segment][part][lane]
  float* dy_spectra_;  // [frequency][group][segment][part][lane]
  float* sums_;        // [frequency][group][channel][part][lane]
  float* rows_;        // [lane][position]
  float* vectors_;     // [position][lane]
};

SpectralWeightGradient::Task::Task(const SpectralWeightGradient& whole, Range outputs,
                                   Range channels)
    : job_(whole.job_),
      dy_(whole.dy_),
      micro_(job_.micro),
      length_(whole.plan_.length),
      hop_(whole.hop_),
      outputs_(outputs),
      channels_(channels),
      groups_(ceil_div(outputs.size, micro_.lanes)),
      most_segments_(whole.plan_.tile_size / hop_ * job_.input.dilation),
      row_stride_(padded_stride(std::max(whole.plan_.tile_size + job_.input.span(),
                                         channels.size * job_.input.kernel_size + length_))),
      input_stride_(
          padded_stride(round_up(channels.size, micro_.lanes) * most_segments_ * input_parts)),
      dy_stride_(padded_stride(groups_ * most_segments_ * complex_parts * micro_.lanes)),
      sums_stride_(padded_stride(groups_ * channels.size * complex_parts * micro_.lanes)),
      input_(thread_scratch(length_ / 2 * (input_stride_ + dy_stride_ + sums_stride_) +
                            2 * micro_.lanes * row_stride_)),
      dy_spectra_(input_ + length_ / 2 * input_stride_),
      sums_(dy_spectra_ + length_ / 2 * dy_stride_),
      rows_(sums_ + length_ / 2 * sums_stride_),
      vectors_(rows_ + micro_.lanes * row_stride_) {}

template <class Transform>
void SpectralWeightGradient::Task::for_each_segment(const ConvInput& input, Tile window,
                                                    Range channels, int64_t hops,
                                                    const Transform& transform) const {
  const int64_t lanes = micro_.lanes;
  const int64_t dilation = job_.input.dilation;
  for (int64_t group = 0; group * lanes < channels.size; ++group) {
    const Range own = intersect(channels, {channels.first + group * lanes, lanes});
    input.stage(micro_, window, own, rows_, row_stride_);
    std::fill(rows_ + own.size * row_stride_, rows_ + lanes * row_stride_, 0.0F);
    micro_.transpose({rows_, row_stride_, nullptr, lanes, window.positions.size, vectors_, lanes});
    for (int64_t hop = 0; hop < hops; ++hop) {
      for (int64_t residue = 0; residue < dilation; ++residue) {
        transform(vectors_ + (hop * hop_ + residue) * lanes,
                  group * most_segments_ + hop * dilation + residue);
      }
    }
  }
}

void SpectralWeightGradient::Task::add(Tile tile, bool is_first) const {
  const ConvInput& x = job_.input;
  const int64_t lanes = micro_.lanes;
  const int64_t hops = ceil_div(tile.size(), hop_);
  const Fourier of_input{length_, fourier_tree(), x.dilation * lanes, input_stride_};
  const Fourier of_dy{length_, fourier_tree(), x.dilation * lanes, dy_stride_};
  const Range read{tile.positions.first - x.pad_left, hops * hop_ + x.span()};
  for_each_segment(x, {tile.samples, read}, channels_, hops, [&](const float* values, int64_t i) {
    micro_.transform_input(of_input, values, input_ + i * input_parts * lanes);
  });
  for_each_segment(dy_, {tile.samples, {tile.positions.first, hops * hop_}}, outputs_, hops,
                   [&](const float* values, int64_t i) {
                     micro_.transform_filter(of_dy, values, hop_ / x.dilation,
                                             dy_spectra_ + i * complex_parts * lanes);
                   });
  for (int64_t frequency = 0; frequency < length_ / 2; ++frequency) {
    multiply(frequency, hops * x.dilation, !is_first);
  }
}

void SpectralWeightGradient::Task::multiply(int64_t frequency, int64_t segments,
                                            bool accumulate) const {
  const int64_t lanes = micro_.lanes;
  const int64_t dy_group_stride = most_segments_ * complex_parts * lanes;
  const int64_t sums_group_stride = channels_.size * complex_parts * lanes;
  for (int64_t group = 0; group < groups_; group += micro_.spectral_tile_groups) {
    const float* const dy = dy_spectra_ + frequency * dy_stride_ + group * dy_group_stride;
    float* const sums = sums_ + frequency * sums_stride_ + group * sums_group_stride;
    for (int64_t channel = 0; channel < channels_.size; channel += micro_.spectral_tile_segments) {
      const int64_t lane = channel % lanes;
      micro_.spectral_gradient_tile({.input = input_ + frequency * input_stride_ +
                                              (channel - lane) * most_segments_ * input_parts +
                                              lane,
                                     .input_group_stride = lanes * input_parts * lanes,
                                     .weights = dy,
                                     .weight_group_stride = dy_group_stride,
                                     .sums = sums + channel * complex_parts * lanes,
                                     .sums_group_stride = sums_group_stride,
                                     .channels = segments,
                                     .segments = channels_.size - channel,
                                     .output_groups = groups_ - group,
                                     .upcoming = dy + dy_stride_,
                                     .accumulate = accumulate});
    }
  }
}

bool SpectralWeightGradient::Task::is_accurate(const float* magnitudes) const {
  double total = 0;
  double least_tap = HUGE_VAL;
  for (int64_t lag = 0; lag < length_; ++lag) {
    const double own = micro_.sum(magnitudes + lag * micro_.lanes, micro_.lanes);
    total += own;
    if (lag < job_.input.kernel_size) least_tap = std::min(least_tap, own);
  }
  return std::isfinite(total) && total <= max_lag_ratio * least_tap * static_cast<double>(length_);
}

bool SpectralWeightGradient::Task::transform_back(float* dweight) const {
  const int64_t lanes = micro_.lanes;
  const int64_t taps = job_.input.kernel_size;
  const int64_t steps = channels_.size * taps;
  const Fourier fourier{length_, fourier_tree(), lanes, sums_stride_};
  float* const magnitudes = input_;  // [lag][lane], in place of what is used up.
  constexpr float gain = 1;
  std::fill_n(magnitudes, length_ * lanes, 0.0F);
  for (int64_t group = 0; group < groups_; ++group) {
    for (int64_t channel = 0; channel < channels_.size; ++channel) {
      // The next channel's taps replace the other lags.
      float* const lags = vectors_ + channel * taps * lanes;
      micro_.transform_back(
          fourier, sums_ + (group * channels_.size + channel) * complex_parts * lanes, lags);
      micro_.add_magnitudes(lags, 0, &gain, 1, length_ * lanes, magnitudes);
    }
    micro_.transpose({vectors_, lanes, nullptr, steps, lanes, rows_, row_stride_});
    const Range outputs = intersect(outputs_, {outputs_.first + group * lanes, lanes});
    for (int64_t i = 0; i < outputs.size; ++i) {
      std::copy_n(rows_ + i * row_stride_, steps,
                  dweight + (outputs.first + i) * job_.weight_stride() + channels_.first * taps);
    }
  }
  return is_accurate(magnitudes);
}

SpectralWeightGradient::SpectralWeightGradient(const ConvJob& job, const ConvInput& dy,
                                               const SpectralGradientPlan& plan,
                                               WorkspaceCarver& carver)
    : job_(job),
      dy_(dy),
      plan_(plan),
      hop_(hop_of(job.input, plan.length)),
      tiles_(
          job.shape.batch, job.shape.out_length,
          {.tile_size = plan.tile_size, .shared_length = 0, .position_multiple = plan.tile_size}),
      shares_(tiles_.count(), plan.share_tiles),
      partial_sums_(carver.take<float>(shares_.count() * weight_count())) {}

bool SpectralWeightGradient::run(MutableArray dweight, const Context& context) const {
  const Partition outputs(job_.shape.out_channels, plan_.block_outputs, plan_.block_outputs);
  const Partition channels(job_.shape.in_channels, plan_.block_channels, plan_.block_channels);
  const int64_t blocks = outputs.count() * channels.count();
  std::atomic<bool> has_failed = false;
  const int64_t cycles = plan_.share_tiles * plan_.tile_size * plan_.block_channels;
  run_tasks(context, shares_.count() * blocks, cycles, [&](int64_t index) {
    if (has_failed) return;
    const int64_t share = index / blocks;
    const Task task(*this, outputs[index % outputs.count()],
                    channels[index % blocks / outputs.count()]);
    const Range tiles = shares_[share];
    for (int64_t i = tiles.first; i < tiles.end(); ++i) task.add(tiles_[i], i == tiles.first);
    if (!task.transform_back(partial_sums_ + share * weight_count())) has_failed = true;
  });
  if (has_failed) return false;
  const Partition runs(weight_count(), added_together);
  run_tasks(context, runs.count(), added_together * shares_.count() / 4,
            [&](int64_t index) { add_shares(runs[index], dweight); });
  return true;
}

void SpectralWeightGradient::add_shares(Range weights, MutableArray dweight) const {
  float* const totals = thread_scratch(weights.size + max_lanes);
  std::copy_n(partial_sums_ + weights.first, weights.size, totals);
  for (int64_t share = 1; share < shares_.count(); ++share) {
    const float* const sums = partial_sums_ + share * weight_count() + weights.first;
    std::transform(totals, totals + weights.size, sums, totals, std::plus{});
  }
  ForwardEpilogue copy{};
  copy.y = Tile{{0, 1}, weights}.of(MutableSignal{dweight.data}, dweight.type, 0);
  job_.micro.finish_forward({dweight.type, 1, weights.size}, {totals, 1, 0}, copy);
}

}  // namespace atrous::cpu
