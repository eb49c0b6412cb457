#include "cpu/weight_gradient.hpp"

#include <array>

#include "cpu/elements.hpp"
#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"

namespace atrous::cpu {
namespace {

constexpr int64_t max_block_outputs = 128;
constexpr int64_t max_block_steps = 384;  // A multiple of every register tile's steps.
constexpr int64_t tile_words = 192;       // A panel stays in L1.

int64_t tiles_per_share(const ConvJob& job, const Tiling& tiles, int64_t blocks) {
  constexpr int64_t wanted_tasks = 64;
  // A share has sums of its own. They should be cheap to add up, and smaller than its part of dy.
  const int64_t least_positions = std::max<int64_t>(512, job.shape.in_channels * job.filter_size());
  return std::max(ceil_div(tiles.count(), ceil_div(wanted_tasks, blocks)),
                  ceil_div(least_positions, tiles.largest().size()));
}

/// Each output's `sums` are those of whole filters.
void write_between_gaps(const ConvJob& job, ChannelSums sums, int64_t filters,
                        MutableArray target) {
  const ConvShape& shape = job.shape;
  const int64_t size = job.filter_size();
  const int64_t stride = job.filter_stride();
  for (int64_t output = 0; output < sums.channels; ++output) {
    for (int64_t value = 0; value < size; ++value) {
      const float* const row = sums.data + output * sums.channel_stride + value;
      const int64_t first = output * job.weight_stride() + shape.place_of(value / shape.phases) +
                            value % shape.phases;
      for (int64_t i = 0; i < filters; ++i) write(target, first + i * stride, row[i * size]);
    }
  }
}

}  // namespace

WeightGradient::WeightGradient(const ConvJob& job, const ConvInput& dy, MutableArray dweight,
                               MutableArray dbias, WorkspaceCarver& carver)
    : micro_(job.micro),
      job_(job),
      dy_(dy),
      dweight_(dweight),
      dbias_(dbias),
      outputs_(job.shape.out_channels * job.shape.out_phases()),
      pairs_(dy.type == DataType::bf16 ? micro_.bf16 : nullptr),
      tiles_(job.shape.batch, job.shape.out_length,
             {.tile_size = pairs_ == nullptr ? tile_words : 2 * tile_words,
              .shared_length = 32,
              .position_multiple = max_lanes}),
      output_blocks_(outputs_, max_block_outputs, micro_.panel_channels),
      tap_blocks_(job.input.kernel_size, max_block_steps),
      channel_blocks_(job.shape.in_channels, max_block_steps / job.filter_size()),
      shares_(tiles_.count(), tiles_per_share(job, tiles_, block_count())),
      stager_(micro_, job.input, tiles_.largest(), tap_blocks_.part_size()),
      panel_sums_(
          round_up(channel_blocks_.part_size() * tap_blocks_.part_size() * job.shape.in_phases(),
                   micro_.weight_tile_steps) *
          micro_.panel_channels),
      block_sums_(ceil_div(output_blocks_.part_size(), micro_.panel_channels) * panel_sums_),
      weight_sums_(carver.take<float>(dweight_.data == nullptr || shares_.count() == 1
                                          ? 0
                                          : shares_.count() * block_count() * block_sums_)),
      bias_sums_(carver.take<double>(dbias_.data == nullptr ? 0 : shares_.count() * outputs_)) {}

int64_t WeightGradient::block_count() const {
  // Output blocks vary fastest, so the first few blocks are all that dbias needs.
  if (dweight_.data == nullptr) return output_blocks_.count();
  return output_blocks_.count() * channel_blocks_.count() * tap_blocks_.count();
}

WeightGradient::Block WeightGradient::block_at(int64_t index) const {
  const int64_t inputs = index / output_blocks_.count();
  return {index, output_blocks_[index % output_blocks_.count()],
          channel_blocks_[inputs / tap_blocks_.count()], tap_blocks_[inputs % tap_blocks_.count()]};
}

float* WeightGradient::weight_sums(int64_t share, const Block& block) const {
  return weight_sums_ + (share * block_count() + block.index) * block_sums_;
}

void WeightGradient::run(const Context& context) const {
  const bool wants_weights = dweight_.data != nullptr;
  if (!wants_weights && dbias_.data == nullptr) return;
  const int64_t blocks = block_count();
  const int64_t cycles = shares_.part_size() * tiles_.largest().size() * block_sums_ / max_lanes;
  run_tasks(context, shares_.count() * blocks, cycles,
            [&](int64_t task) { sum_share(task / blocks, block_at(task % blocks)); });
  if (wants_weights && shares_.count() != 1) {
    const int64_t panels = block_sums_ / panel_sums_;
    run_tasks(context, blocks * panels, panel_sums_ * (2 + shares_.count() / 2),
              [&](int64_t task) { add_shares(block_at(task / panels), task % panels); });
  }
  if (dbias_.data != nullptr) write_bias();
}

void WeightGradient::sum_share(int64_t share, const Block& block) const {
  const int64_t width = micro_.panel_channels;
  const int64_t group = micro_.weight_tile_steps;
  const int64_t row_stride = padded_stride(tiles_.largest().size());
  const int64_t row_floats = width * std::max(row_stride, padded_stride(max_block_steps));
  const Repeats phases{job_.shape.in_phases(), job_.shape.in_channels};
  const int64_t tap_steps = phases.count * block.channels.size;
  const int64_t staged_floats = tap_steps * stager_.channel_stride();
  float* const rows = thread_scratch(2 * row_floats + staged_floats + block_sums_);
  float* const panel = rows + row_floats;
  float* const staged = panel + row_floats;
  const bool wants_weights = dweight_.data != nullptr;
  const bool is_alone = shares_.count() == 1;
  float* const block_sums =
      wants_weights && !is_alone ? weight_sums(share, block) : staged + staged_floats;
  std::array<std::int32_t, max_block_steps> offsets{};
  for (int64_t tap = 0, step = 0; tap < block.taps.size; ++tap) {
    for (int64_t i = 0; i < tap_steps; ++i) offsets[step++] = stager_.offset(i, tap);
  }

  if (wants_weights) std::fill_n(block_sums, block_sums_, 0.0F);
  const auto multiply = pairs_ == nullptr ? micro_.weight_tile : pairs_->weight_tile;
  double* bias_sums = nullptr;
  if (dbias_.data != nullptr && block.index < output_blocks_.count()) {
    bias_sums = bias_sums_ + share * outputs_;
    std::fill_n(bias_sums + block.outputs.first, block.outputs.size, 0.0);
  }

  for (int64_t index = shares_[share].first; index < shares_[share].end(); ++index) {
    const Tile tile = tiles_[index];
    const Range taps = intersect(block.taps, job_.input.live_taps(tile.positions));
    const int64_t first_step = (taps.first - block.taps.first) * tap_steps / group * group;
    const int64_t end_step = (taps.end() - block.taps.first) * tap_steps;
    Prefetcher prefetcher;
    if (index + 1 < shares_[share].end()) {
      job_.input.prefetch(tiles_[index + 1], block.channels, prefetcher, phases);
      prefetcher.add(dy_.signal, dy_.type, tiles_[index + 1], block.outputs);
      prefetcher.spread_over(ceil_div(block.outputs.size, width) *
                             ceil_div(end_step - first_step, group));
    }
    if (wants_weights) {
      job_.stage_input(stager_, tile, block.channels, block.taps, staged);
      if (pairs_ != nullptr) pairs_->narrow(staged, staged_floats, staged);
    }
    for (int64_t i = 0; i < block.outputs.size; i += width) {
      const Range outputs = intersect(block.outputs, {block.outputs.first + i, width});
      stage_dy(tile, outputs, rows, bias_sums);
      if (!wants_weights) continue;
      make_panel(tile.size(), outputs.size, rows, panel);
      float* const sums = block_sums + i / width * panel_sums_;
      for (int64_t step = first_step; step < end_step; step += group) {
        prefetcher.advance();
        multiply({panel, staged, &offsets[step], tile.size(), outputs.size, sums + step * width});
      }
    }
  }
  for (int64_t i = 0; wants_weights && is_alone && i * width < block.outputs.size; ++i) {
    write_weights(block, i, block_sums + i * panel_sums_, rows);
  }
}

void WeightGradient::stage_dy(Tile tile, Range outputs, float* rows, double* bias_sums) const {
  const int64_t stride = padded_stride(tiles_.largest().size());
  dy_.stage(micro_, tile, outputs, rows, stride);
  for (int64_t i = 0; bias_sums != nullptr && i < outputs.size; ++i) {
    bias_sums[outputs.first + i] += micro_.sum(rows + i * stride, tile.size());
  }
}

void WeightGradient::make_panel(int64_t positions, int64_t outputs, float* rows,
                                float* panel) const {
  const int64_t stride = padded_stride(tiles_.largest().size());
  for (int64_t i = 0; pairs_ != nullptr && i < outputs; ++i) {
    pairs_->narrow(rows + i * stride, positions, rows + i * stride);
  }
  const int64_t words = pairs_ == nullptr ? positions : ceil_div(positions, 2);
  micro_.transpose({rows, stride, nullptr, outputs, words, panel, micro_.panel_channels});
}

void WeightGradient::add_shares(const Block& block, int64_t panel) const {
  float* const totals =
      thread_scratch(panel_sums_ + micro_.panel_channels * padded_stride(max_block_steps));
  std::fill_n(totals, panel_sums_, 0.0F);
  for (int64_t share = 0; share < shares_.count(); ++share) {
    const float* const sums = weight_sums(share, block) + panel * panel_sums_;
    std::transform(totals, totals + panel_sums_, sums, totals, std::plus{});
  }
  write_weights(block, panel, totals, totals + panel_sums_);
}

void WeightGradient::write_weights(const Block& block, int64_t panel, const float* totals,
                                   float* rows) const {
  const int64_t width = micro_.panel_channels;
  const Range outputs = intersect(block.outputs, {block.outputs.first + panel * width, width});
  std::array<std::int32_t, max_block_steps> offsets{};
  const int64_t tap_steps = job_.shape.phases * block.channels.size;
  int64_t steps = 0;
  for (int64_t channel = 0; channel < block.channels.size; ++channel) {
    for (int64_t tap = 0; tap < block.taps.size; ++tap) {
      for (int64_t step = channel; step < tap_steps; step += block.channels.size) {
        offsets[steps++] = static_cast<std::int32_t>((tap * tap_steps + step) * width);
      }
    }
  }
  const int64_t stride = padded_stride(steps);
  micro_.transpose({totals, 0, offsets.data(), steps, outputs.size, rows, stride});

  // A block has all taps or one channel, so an output's steps are adjacent in dweight too.
  const Array first = job_.filter(dweight_, outputs.first, block.channels.first, block.taps.first);
  if (job_.shape.has_gaps()) {
    return write_between_gaps(job_, {rows, outputs.size, stride}, block.channels.size,
                              {const_cast<void*>(first.data), first.type});
  }
  ForwardEpilogue copy{};
  copy.y = {const_cast<void*>(first.data), 0};
  copy.y_channel_stride = job_.weight_stride();
  micro_.finish_forward({first.type, 1, steps}, {rows, outputs.size, stride}, copy);
}

void WeightGradient::write_bias() const {
  const int64_t channels = job_.shape.out_channels;
  for (int64_t channel = 0; channel < channels; ++channel) {
    double total = 0;
    for (int64_t part = 0; part < shares_.count() * job_.shape.out_phases(); ++part) {
      total += bias_sums_[part * channels + channel];
    }
    write(dbias_, channel, total);
  }
}

}  // namespace atrous::cpu
