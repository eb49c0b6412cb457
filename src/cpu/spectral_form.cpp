#include "cpu/spectral_form.hpp"

#include <bitset>
#include <numeric>
#include <utility>

#include "cpu/direct_form.hpp"
#include "cpu/fourier_tree.hpp"
#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"

namespace atrous::cpu {
namespace {

// A segment's rounding errors are then at most about 2^-18 of any position's magnitude.
constexpr float max_magnitude_ratio = 64;
// With these two, no transform and no sum can overflow.
constexpr float max_magnitude = 0x1p88F;
constexpr float least_gain = 0x1p-24F;
constexpr float least_input = 0x1p-100F;  // A transform of smaller ones may underflow.

constexpr int64_t max_prefetched_values = 1 << 17;  // More would push the spectra out of L2.
constexpr int64_t panel_channels = 64;              // Longer runs of additions would lose accuracy.
constexpr int64_t filter_task_channels = 256;
constexpr int64_t filter_chunk_floats = 256;

}  // namespace

/// The transformed filters of some outputs, in groups of a vector's lanes.
struct SpectralForm::Filters {
  Range outputs;
  float* spectra;  // [group][frequency][channel][part][lane]
  float* gains;    // [group][channel]: the sum of the weights' magnitudes.
};

/// Sums one block of outputs over some consecutive tiles.
class SpectralForm::Task {
 public:
  Task(const SpectralForm& form, const Filters& filters, Range tiles, Range block);

  /// Returns which tiles it has left undone.
  std::bitset<max_task_tiles> run(const Epilogue& epilogue);

 private:
  /// The weights that stay in L1 while all segments pass.
  struct Panel {
    int64_t frequency;
    int64_t group;
    int64_t channel;
  };

  [[nodiscard]] int64_t hops_in(Tile tile) const { return ceil_div(tile.size(), form_.hop_); }
  void add_up_gains();
  [[nodiscard]] bool transform_input(Tile tile, int64_t first_segment);
  [[nodiscard]] bool is_accurate(Range positions) const;
  void queue_prefetches(const Epilogue& epilogue);
  [[nodiscard]] Panel after(Panel panel) const;
  [[nodiscard]] const float* weights_of(Panel panel) const;
  void multiply(Panel panel);
  void transform_back(int64_t tile_index, int64_t first_segment, const Epilogue& epilogue);

  const SpectralForm& form_;
  const ConvJob& job_;
  const Microkernels& micro_;
  const Filters& filters_;
  Range tiles_;
  Range block_;
  Range groups_;  // The block's, among the filters'.
  int64_t segments_ = 0;
  int64_t row_stride_;
  Fourier fourier_;

  // The sums at a frequency replace the input at the one before, which is still in cache.
  float* spectra_;
  float* rows_;     // [lane][position]
  float* vectors_;  // [position][lane]
  float* magnitudes_;
  float* gains_;
  float total_gain_ = 0;
  Prefetcher prefetcher_;
};

SpectralForm::Task::Task(const SpectralForm& form, const Filters& filters, Range tiles, Range block)
    : form_(form),
      job_(form.job_),
      micro_(job_.micro),
      filters_(filters),
      tiles_(tiles),
      block_(block) {
  const int64_t lanes = micro_.lanes;
  const int64_t channels = job_.shape.in_channels;
  const int64_t length = form.plan_.length;
  groups_ = {(block.first - filters.outputs.first) / lanes, ceil_div(block.size, lanes)};
  for (int64_t i = tiles.first; i < tiles.end(); ++i) {
    segments_ += hops_in(form.tiles_[i]) * job_.input.dilation;
  }
  row_stride_ = padded_stride(hops_in(form.tiles_.largest()) * form.hop_ + job_.input.span());
  const int64_t segment_floats =
      std::max(input_parts * round_up(channels, lanes), complex_parts * groups_.size * lanes);
  fourier_ = {length, fourier_tree(), job_.input.dilation * lanes,
              padded_stride(segments_ * segment_floats)};

  const int64_t spectra = (length / 2 + 1) * fourier_.frequency_stride;
  spectra_ = thread_scratch(spectra + (2 * lanes + 1) * row_stride_ + channels);
  rows_ = spectra_ + spectra;
  vectors_ = rows_ + lanes * row_stride_;
  magnitudes_ = vectors_ + lanes * row_stride_;
  gains_ = magnitudes_ + row_stride_;
}

std::bitset<max_task_tiles> SpectralForm::Task::run(const Epilogue& epilogue) {
  const auto for_each_tile = [&](const auto& action) {
    for (int64_t i = 0, segment = 0; i < tiles_.size; ++i) {
      const Tile tile = form_.tiles_[tiles_.first + i];
      action(i, tile, segment);
      segment += hops_in(tile) * job_.input.dilation;
    }
  };
  add_up_gains();
  std::bitset<max_task_tiles> undone;
  for_each_tile(
      [&](int64_t i, Tile tile, int64_t segment) { undone[i] = !transform_input(tile, segment); });
  if (std::cmp_equal(undone.count(), tiles_.size)) return undone;
  queue_prefetches(epilogue);
  for (Panel panel{}; panel.frequency < fourier_.length / 2; panel = after(panel)) multiply(panel);
  for_each_tile([&](int64_t i, Tile /*tile*/, int64_t segment) {
    if (!undone[i]) transform_back(tiles_.first + i, segment, epilogue);
  });
  return undone;
}

void SpectralForm::Task::add_up_gains() {
  const int64_t channels = job_.shape.in_channels;
  std::fill_n(gains_, channels, least_gain);
  for (int64_t group = groups_.first; group < groups_.end(); ++group) {
    std::transform(gains_, gains_ + channels, filters_.gains + group * channels, gains_,
                   std::plus{});
  }
  total_gain_ = std::reduce(gains_, gains_ + channels);
}

bool SpectralForm::Task::transform_input(Tile tile, int64_t first_segment) {
  const int64_t lanes = micro_.lanes;
  const int64_t first = tile.positions.first - job_.input.pad_left;
  const int64_t width = hops_in(tile) * form_.hop_ + job_.input.span();
  // The last segments may reach past what the outputs read. They get zeros there.
  ConvInput input = job_.input;
  input.length = std::clamp<int64_t>(first + tile.size() + input.span(), 0, input.length);

  std::fill_n(magnitudes_, row_stride_, 0.0F);
  float* spectrum = spectra_ + fourier_.frequency_stride + first_segment * input_parts * lanes;
  for (int64_t channel = 0; channel < job_.shape.in_channels; channel += lanes) {
    const int64_t count = std::min(lanes, job_.shape.in_channels - channel);
    input.stage(micro_, {tile.samples, {first, width}}, {channel, count}, rows_, row_stride_);
    std::fill(rows_ + count * row_stride_, rows_ + lanes * row_stride_, 0.0F);
    micro_.add_magnitudes(rows_, row_stride_, gains_ + channel, count, width, magnitudes_);
    micro_.transpose({rows_, row_stride_, nullptr, lanes, width, vectors_, lanes});
    float* target = spectrum + channel * segments_ * input_parts;
    for (int64_t start = 0; start < tile.size(); start += form_.hop_) {
      for (int64_t t = start; t < start + input.dilation; ++t, target += input_parts * lanes) {
        micro_.transform_input(fourier_, vectors_ + t * lanes, target);
      }
    }
  }
  return is_accurate(intersect({0, width}, {-first, input.length}));
}

bool SpectralForm::Task::is_accurate(Range positions) const {
  if (positions.size == 0) return false;
  const auto [least, most] = micro_.extremes(magnitudes_ + positions.first, positions.size);
  return most == 0 || (most <= max_magnitude && most <= max_magnitude_ratio * least &&
                       least >= least_input * total_gain_);
}

void SpectralForm::Task::queue_prefetches(const Epilogue& epilogue) {
  const Tile tile = form_.tiles_[tiles_.first];
  if (tile.size() * (job_.shape.in_channels + block_.size) > max_prefetched_values) return;
  for (const Signal& signal : epilogue.touched)
    prefetcher_.add(signal, job_.input.type, tile, block_);
  if (tiles_.end() < form_.tiles_.count()) {
    job_.input.prefetch(form_.tiles_[tiles_.end()], {0, job_.shape.in_channels}, prefetcher_);
  }
  prefetcher_.spread_over(fourier_.length / 2 * ceil_div(job_.shape.in_channels, panel_channels) *
                          ceil_div(groups_.size, micro_.spectral_tile_groups) *
                          ceil_div(segments_, micro_.spectral_tile_segments));
}

SpectralForm::Task::Panel SpectralForm::Task::after(Panel panel) const {
  const auto [frequency, group, channel] = panel;
  if (channel + panel_channels < job_.shape.in_channels)
    return {frequency, group, channel + panel_channels};
  if (group + micro_.spectral_tile_groups < groups_.size)
    return {frequency, group + micro_.spectral_tile_groups, 0};
  return {frequency + 1, 0, 0};
}

const float* SpectralForm::Task::weights_of(Panel panel) const {
  return filters_.spectra + (groups_.first + panel.group) * form_.filter_group_stride_ +
         panel.frequency * form_.filter_frequency_stride_ +
         panel.channel * complex_parts * micro_.lanes;
}

void SpectralForm::Task::multiply(Panel panel) {
  const int64_t lanes = micro_.lanes;
  float* const sums = spectra_ + panel.frequency * fourier_.frequency_stride;
  SpectralTile tile{
      .input = sums + fourier_.frequency_stride + panel.channel * segments_ * input_parts,
      .input_group_stride = segments_ * input_parts * lanes,
      .weights = weights_of(panel),
      .weight_group_stride = form_.filter_group_stride_,
      .sums = sums + panel.group * segments_ * complex_parts * lanes,
      .sums_group_stride = segments_ * complex_parts * lanes,
      .channels = std::min(panel_channels, job_.shape.in_channels - panel.channel),
      .segments = segments_,
      .output_groups = groups_.size - panel.group,
      .upcoming = nullptr,
      .accumulate = panel.channel > 0};
  // Each register tile fetches half of a group of the next panel.
  const Panel next = after(panel);
  const int64_t next_groups = std::min(micro_.spectral_tile_groups, groups_.size - next.group);
  const int64_t halves = next.frequency < fourier_.length / 2 ? 2 * next_groups : 0;
  const int64_t step = micro_.spectral_tile_segments;
  for (int64_t half = 0;; ++half) {
    tile.upcoming = half < halves ? weights_of({next.frequency, next.group + half / 2,
                                                next.channel + half % 2 * tile.channels / 2})
                                  : tile.weights;
    prefetcher_.advance();
    micro_.spectral_tile(tile);
    tile.segments -= step;
    if (tile.segments <= 0) return;
    tile.input += step * input_parts * lanes;
    tile.sums += step * complex_parts * lanes;
  }
}

void SpectralForm::Task::transform_back(int64_t tile_index, int64_t first_segment,
                                        const Epilogue& epilogue) {
  const int64_t lanes = micro_.lanes;
  const Tile tile = form_.tiles_[tile_index];
  for (int64_t group = 0; group < groups_.size; ++group) {
    const float* source = spectra_ + (group * segments_ + first_segment) * complex_parts * lanes;
    // A segment's last values have wrapped around. The next segment's replace them.
    for (int64_t start = 0; start < tile.size(); start += form_.hop_) {
      for (int64_t t = start; t < start + job_.input.dilation;
           ++t, source += complex_parts * lanes) {
        micro_.transform_back(fourier_, source, vectors_ + t * lanes);
      }
    }
    micro_.transpose({vectors_, lanes, nullptr, tile.size(), lanes, rows_, row_stride_});
    const Range outputs = intersect(block_, {block_.first + group * lanes, lanes});
    epilogue.finish(tile_index, tile, outputs.first, {rows_, outputs.size, row_stride_});
  }
}

SpectralForm::SpectralForm(const ConvJob& job, const SpectralPlan& plan)
    : job_(job),
      plan_(plan),
      tiles_(
          job.shape.batch, job.shape.out_length,
          {.tile_size = plan.tile_size, .shared_length = 0, .position_multiple = plan.tile_size}),
      hop_(hop_of(job.input, plan.length)),
      filter_frequency_stride_(
          padded_stride(job.shape.in_channels * complex_parts * job.micro.lanes)),
      filter_group_stride_(padded_stride(plan.length / 2 * filter_frequency_stride_)) {}

int64_t SpectralForm::round_groups() const {
  return ceil_div(std::min(plan_.round_channels, job_.shape.out_channels), job_.micro.lanes);
}

int64_t SpectralForm::workspace_floats() const {
  return round_groups() * (filter_group_stride_ + job_.shape.in_channels);
}

void SpectralForm::transform_filters(Array weight, const Filters& filters, int64_t group,
                                     Range channels) const {
  const Microkernels& micro = job_.micro;
  const int64_t lanes = micro.lanes;
  const int64_t taps = job_.input.kernel_size;
  const Range outputs = intersect(filters.outputs, {filters.outputs.first + group * lanes, lanes});
  const bool transposed = job_.shape.transposed;
  // Forward, an output's filters lie side by side, and one transposition serves many.
  const int64_t chunk_size = transposed ? 1 : ceil_div(filter_chunk_floats, taps);
  const int64_t row_stride = transposed ? taps : padded_stride(chunk_size * taps);
  const int64_t row_floats = padded_stride(lanes * row_stride);
  float* const rows = thread_scratch(row_floats + lanes * padded_stride(chunk_size * taps));
  float* const vectors = rows + row_floats;
  if (outputs.size < lanes) std::fill_n(rows, row_floats, 0.0F);

  const int64_t rows_read = transposed ? 1 : outputs.size;
  const auto length_of = [&](int64_t count) { return (transposed ? outputs.size : count) * taps; };
  const Fourier fourier{plan_.length, fourier_tree(), transposed ? -lanes : lanes,
                        filter_frequency_stride_};
  for (int64_t first = channels.first; first < channels.end(); first += chunk_size) {
    const int64_t count = std::min(chunk_size, channels.end() - first);
    job_.stage_weights(job_.filter(weight, outputs.first, first), rows_read, length_of(count), rows,
                       row_stride);
    Prefetcher prefetcher;
    if (const int64_t ahead = first + (transposed ? 4 : chunk_size); ahead < channels.end()) {
      job_.prefetch_weights(job_.filter(weight, outputs.first, ahead), rows_read,
                            length_of(std::min(chunk_size, channels.end() - ahead)), prefetcher);
    }
    prefetcher.spread_over(count);
    micro.transpose({rows, row_stride, nullptr, lanes, count * taps, vectors, lanes});
    for (int64_t channel = first; channel < first + count; ++channel) {
      prefetcher.advance();
      const int64_t first_tap = transposed ? taps - 1 : (channel - first) * taps;
      filters.gains[group * job_.shape.in_channels + channel] = micro.transform_filter(
          fourier, vectors + first_tap * lanes, taps,
          filters.spectra + group * filter_group_stride_ + channel * complex_parts * lanes);
    }
  }
}

void SpectralForm::run(Array weight, float* workspace, const Epilogue& epilogue,
                       const Context& context) const {
  const ConvShape& shape = job_.shape;
  const Partition parts(shape.in_channels, filter_task_channels);
  const Partition tile_runs(tiles_.count(), plan_.task_tiles);
  const DirectForm direct(job_, tiles_);
  for (int64_t first = 0; first < shape.out_channels; first += plan_.round_channels) {
    const Filters filters{intersect({0, shape.out_channels}, {first, plan_.round_channels}),
                          workspace, workspace + round_groups() * filter_group_stride_};
    run_tasks(context, ceil_div(filters.outputs.size, job_.micro.lanes) * parts.count(),
              8 * plan_.length * parts.part_size(), [&](int64_t task) {
                transform_filters(weight, filters, task / parts.count(),
                                  parts[task % parts.count()]);
              });

    const int64_t blocks = ceil_div(filters.outputs.size, plan_.block_channels);
    const int64_t cycles = plan_.task_tiles * plan_.tile_size * 2 * shape.in_channels;
    run_tasks(context, blocks * tile_runs.count(), cycles, [&](int64_t task) {
      const Range tiles = tile_runs[task % tile_runs.count()];
      const Range block = intersect(
          filters.outputs,
          {first + task / tile_runs.count() * plan_.block_channels, plan_.block_channels});
      const auto undone = Task(*this, filters, tiles, block).run(epilogue);
      for (int64_t i = 0; i < tiles.size; ++i) {
        if (undone[i]) direct.sum(tiles.first + i, block, weight, epilogue);
      }
    });
  }
}

}  // namespace atrous::cpu
