#include "cpu/direct_form.hpp"

#include <numeric>
#include <utility>

#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"

namespace atrous::cpu {
namespace {

constexpr int64_t max_block_channels = DirectForm::max_block_channels;
constexpr int64_t max_block_rows = 2 * max_block_channels;  // Whole phases and register tiles.
constexpr int64_t max_block_sums = 32768;                   // A quarter of a small L2.
constexpr int64_t max_chunk_taps = 128;
constexpr int64_t max_chunk_steps = 256;
constexpr int64_t max_column_floats = 5120;  // What a register tile reads of a chunk stays in L1.

Tiling choose_tiles(const ConvJob& job) {
  constexpr int64_t wanted_tasks = 64;
  constexpr int64_t shared_length = 64;
  const int64_t outputs = job.shape.out_channels * job.shape.out_phases();
  constexpr int64_t smallest = 192;  // Each tile reads all weights anew.
  constexpr int64_t largest = 768;
  const ConvShape& shape = job.shape;
  const Partition blocks(outputs, max_block_channels);
  const int64_t for_threads = shape.batch * shape.out_length * blocks.count() / wanted_tasks;
  const int64_t size =
      std::clamp(std::min(max_block_sums / blocks.part_size(), for_threads), smallest, largest);
  const int64_t multiple = job.micro.conv_tile_positions;
  return {shape.batch,
          shape.out_length,
          {.tile_size = size, .shared_length = shared_length, .position_multiple = multiple}};
}

/// Each block stages the input anew, so they are small only where tasks would be too few.
Partition choose_blocks(const ConvJob& job, const Tiling& tiles) {
  constexpr int64_t wanted_tasks = 8;
  const int64_t phases = job.shape.out_phases();
  const int64_t for_floats = job.input.kernel_size < 3 ? 64 : 32;
  const int64_t worthwhile = DirectForm::multiplies_pairs(job) ? 2 * for_floats : for_floats;
  // Rows that share a tile are staged one by one, for each tap.
  const int64_t smallest = tiles.largest().samples.size > 1 ? 128 : worthwhile;
  const int64_t for_threads =
      ceil_div(job.shape.out_channels * phases * tiles.count(), wanted_tasks);
  const int64_t for_cache = 2 * max_block_sums / tiles.largest().size();
  const int64_t rows = std::clamp(std::min(for_threads, for_cache), smallest, max_block_channels);
  const int64_t group = job.micro.conv_tile_channels;
  return {job.shape.out_channels, rows / phases,
          phases > 2 * group ? 1 : group / std::gcd(group, phases)};
}

Partition choose_chunks(const ConvJob& job, const Stager& stager, bool has_pairs) {
  const int64_t channels = job.shape.in_channels;
  const int64_t taps = job.input.kernel_size;
  if (taps > max_chunk_taps) return {channels, 1};
  const int64_t phases = job.shape.in_phases();
  // Gaps are copied with the weights.
  const int64_t for_copies = job.shape.has_gaps()
                                 ? max_chunk_steps * job.shape.out_phases() / job.filter_stride()
                                 : channels;
  if (has_pairs) {
    const int64_t steps =
        std::min(2 * max_column_floats / job.micro.conv_tile_positions, max_chunk_steps);
    return {channels, std::max<int64_t>(std::min(steps / (taps * phases), for_copies) / 2, 1) * 2,
            2};
  }
  const int64_t window = job.micro.conv_tile_positions + line_floats;
  const int64_t column = window + (taps - 1) * std::min(window, stager.tap_stride());
  const int64_t for_steps = std::min(max_column_floats / column, max_chunk_steps / taps) / phases;
  return {channels, std::min(for_steps, for_copies)};
}

}  // namespace

/// Sums one block of outputs over one tile.
class DirectForm::Task {
 public:
  Task(const DirectForm& form, Tile tile, Range block, Array weight);

  void add(Range channels, Range taps, Prefetcher prefetcher);
  [[nodiscard]] ChannelSums sums(int64_t phase) const {
    return {sums_ + phase * sums_stride_, block_.size, job_.shape.out_phases() * sums_stride_};
  }

 private:
  /// A chunk's weights. Strides count words.
  struct Weights {
    const std::byte* data;
    const void* next;  // What follows the last output's.
    int64_t output_stride;
    int64_t channel_stride;  // Only if they are transposed.
  };

  [[nodiscard]] Weights forward_weights(Range channels, Range taps) const;
  [[nodiscard]] Weights transposed_weights(Range channels, Range taps) const;
  void list_rows(const Weights& weights);
  void list_steps(int64_t channels, int64_t taps, Range live, const Weights& weights);
  void add_step(std::int32_t input, int64_t word);
  void add_pair(std::int32_t first, std::int32_t second, int64_t word);

  const DirectForm& form_;
  const ConvJob& job_;
  const Microkernels& micro_;
  Tile tile_;
  Range block_;
  Array weight_;
  int64_t rows_;  // A row is one phase of an output.
  int64_t sums_stride_;

  float* sums_;
  float* staged_;
  float* staged_weights_;
  float* column_words_;

  // The steps of a chunk of this many channels and taps, of which these read more than padding.
  std::array<int64_t, 4> listed_{};
  int64_t step_count_ = 0;
  std::array<int64_t, max_block_rows> row_offsets_;
  std::array<Step, max_chunk_steps> steps_;
  std::array<std::int32_t, max_chunk_steps> pair_offsets_;
};

DirectForm::Task::Task(const DirectForm& form, Tile tile, Range block, Array weight)
    : form_(form),
      job_(form.job_),
      micro_(job_.micro),
      tile_(tile),
      block_(block),
      weight_(weight),
      rows_(block.size * job_.shape.out_phases()),
      sums_stride_(padded_stride(tile.size())) {
  const int64_t channels = form.channel_chunks_.part_size();
  const int64_t taps = job_.shape.room_of(form.tap_chunks_.part_size());
  const int64_t sums = round_up(rows_, micro_.conv_tile_channels) * sums_stride_;
  const int64_t staged = job_.shape.in_phases() * channels * form.stager_.channel_stride();
  const int64_t weights = job_.shape.transposed ? (channels + 2) * padded_stride(block.size * taps)
                                                : block.size * padded_stride(channels * taps);
  sums_ =
      thread_scratch(sums + staged + weights + max_chunk_steps * micro_.conv_tile_positions / 2);
  staged_ = sums_ + sums;
  staged_weights_ = staged_ + staged;
  column_words_ = staged_weights_ + weights;
}

DirectForm::Task::Weights DirectForm::Task::forward_weights(Range channels, Range taps) const {
  const Array first = job_.filter(weight_, block_.first, channels.first, taps.first);
  const int64_t values_in_word = form_.has_pairs_ ? 2 : 1;
  if (first.type == (form_.has_pairs_ ? DataType::bf16 : DataType::f32)) {
    return {static_cast<const std::byte*>(first.data),
            job_.filter(weight_, block_.first, channels.end()).data,
            job_.weight_stride() / values_in_word, 0};
  }
  const int64_t length = channels.size * job_.shape.room_of(taps.size);
  const int64_t stride = padded_stride(length);
  job_.stage_weights(first, block_.size, length, staged_weights_, stride);
  if (form_.has_pairs_) micro_.bf16->narrow(staged_weights_, block_.size * stride, staged_weights_);
  return {reinterpret_cast<const std::byte*>(staged_weights_), staged_weights_,
          stride / values_in_word, 0};
}

/// In place, the rows of a chunk would often fall into the same sets of a cache.
DirectForm::Task::Weights DirectForm::Task::transposed_weights(Range channels, Range taps) const {
  const int64_t kernel_size = job_.input.kernel_size;
  const int64_t length = block_.size * job_.shape.room_of(taps.size);
  const int64_t stride = padded_stride(length);
  const auto first_of = [&](int64_t channel) {
    return job_.filter(weight_, block_.first, channels.first + channel, kernel_size - taps.end());
  };
  if (form_.has_pairs_) {
    float* const two_rows = staged_weights_ + channels.size * stride;
    const std::array offsets{0, static_cast<std::int32_t>(stride)};
    for (int64_t pair = 0; pair < channels.size / 2; ++pair) {
      job_.stage_weights(first_of(2 * pair), 2, length, two_rows, stride);
      micro_.bf16->pair_rows(two_rows, offsets.data(), 1, length, staged_weights_ + pair * stride,
                             0);
    }
  } else if (taps.size == kernel_size) {
    job_.stage_weights(first_of(0), channels.size, length, staged_weights_, stride);
  } else {
    micro_.stage({weight_.type, block_.size, taps.size},
                 {{first_of(0).data, kernel_size}, 1, 0, nullptr, {}},
                 {staged_weights_, 0, 0, taps.size});
  }
  return {reinterpret_cast<const std::byte*>(staged_weights_), staged_weights_,
          job_.shape.room_of(taps.size), stride};
}

void DirectForm::Task::list_rows(const Weights& weights) {
  // Rows past the last repeat the first. Their sums are never read.
  std::fill_n(&row_offsets_[rows_], micro_.conv_tile_channels, 0);
  for (int64_t output = 0, row = 0; output < block_.size; ++output) {
    for (int64_t phase = 0; phase < job_.shape.out_phases(); ++phase) {
      row_offsets_[row++] = output * weights.output_stride + phase;
    }
  }
}

void DirectForm::Task::add_step(std::int32_t input, int64_t word) {
  // Each step prefetches for one row, in turn.
  const int64_t upcoming = row_offsets_[step_count_ & (micro_.conv_tile_channels - 1)] + word;
  steps_[step_count_++] = {input, static_cast<std::int32_t>(word),
                           static_cast<std::uint32_t>(upcoming * sizeof(float))};
}

void DirectForm::Task::add_pair(std::int32_t first, std::int32_t second, int64_t word) {
  pair_offsets_[2 * step_count_] = first;
  pair_offsets_[2 * step_count_ + 1] = second;
  add_step(static_cast<std::int32_t>(step_count_ * micro_.conv_tile_positions), word);
}

void DirectForm::Task::list_steps(int64_t channels, int64_t taps, Range live,
                                  const Weights& weights) {
  const std::array wanted{channels, taps, live.first, live.size};
  if (std::exchange(listed_, wanted) == wanted) return;
  list_rows(weights);
  step_count_ = 0;
  const Stager& stager = form_.stager_;
  const bool has_pairs = form_.has_pairs_;
  if (job_.shape.transposed) {
    // A pair is one tap of two channels.
    for (int64_t channel = 0, row = 0; channel < channels; channel += has_pairs ? 2 : 1, ++row) {
      for (int64_t tap = live.first; tap < live.end(); ++tap) {
        const int64_t word = row * weights.channel_stride + job_.shape.place_of(taps - 1 - tap);
        if (has_pairs) {
          add_pair(stager.offset(channel, tap), stager.offset(channel + 1, tap), word);
        } else {
          add_step(stager.offset(channel, tap), word);
        }
      }
    }
    return;
  }
  // A pair is two neighbours in memory: of one filter, or its last value and the next one's first.
  std::int32_t previous = 0;
  bool previous_is_live = false;
  job_.for_each_step(stager, channels, taps, [&](std::int32_t input, int64_t tap, int64_t index) {
    const bool is_live = tap >= live.first && tap < live.end();
    if (!has_pairs && is_live) add_step(input, index);
    if (has_pairs && index % 2 == 1 && (is_live || previous_is_live))
      add_pair(previous, input, index / 2);
    previous = input;
    previous_is_live = is_live;
  });
}

void DirectForm::Task::add(Range channels, Range taps, Prefetcher prefetcher) {
  job_.stage_input(form_.stager_, tile_, channels, taps, staged_);
  const Weights weights =
      job_.shape.transposed ? transposed_weights(channels, taps) : forward_weights(channels, taps);
  const auto multiply = form_.has_pairs_ ? micro_.bf16->conv_tile : micro_.conv_tile;
  const int64_t group = micro_.conv_tile_channels;
  const int64_t column = micro_.conv_tile_positions;
  prefetcher.spread_over(ceil_div(tile_.size(), column) * ceil_div(rows_, group));
  for (int64_t t = 0, width = 0; t < tile_.size(); t += width) {
    // A column of one vector is slow, so the one before it leaves two.
    const int64_t left = tile_.size() - t;
    width = left > column + micro_.lanes ? column : left > column ? column - micro_.lanes : left;
    const Range positions =
        tile_.samples.size > 1 ? tile_.positions : Range{tile_.positions.first + t, width};
    const Range live = intersect(taps, job_.input.live_taps(positions));
    list_steps(channels.size, taps.size, {live.first - taps.first, live.size}, weights);
    if (form_.has_pairs_) {
      micro_.bf16->pair_rows(staged_ + t, pair_offsets_.data(), step_count_, width, column_words_,
                             column);
    }
    ConvTile operands{.weights = weights.data,
                      .row_offsets = nullptr,
                      .upcoming = nullptr,
                      .rows = 0,
                      .input = form_.has_pairs_ ? column_words_ : staged_ + t,
                      .steps = steps_.data(),
                      .step_count = step_count_,
                      .positions = width,
                      .sums = nullptr,
                      .sums_stride = sums_stride_,
                      .accumulate = channels.first > 0 || taps.first > 0};
    for (int64_t i = 0; i < rows_; i += group) {
      operands.row_offsets = &row_offsets_[i];
      operands.upcoming =
          i + group < rows_ ? weights.data + row_offsets_[i + group] * sizeof(float) : weights.next;
      operands.rows = rows_ - i;
      operands.sums = sums_ + i * sums_stride_ + t;
      prefetcher.advance();
      multiply(operands);
    }
  }
}

bool DirectForm::multiplies_pairs(const ConvJob& job) {
  const int64_t taps = job.input.kernel_size;
  const int64_t run = job.shape.transposed ? job.shape.in_channels : job.weight_stride();
  if (job.shape.has_gaps() && !job.shape.transposed) return false;
  // Pairing the input costs as much as multiplying it for a few outputs.
  return job.micro.bf16 != nullptr && job.input.type == DataType::bf16 && run % 2 == 0 &&
         taps <= max_chunk_taps &&
         job.shape.out_channels * job.shape.out_phases() > job.micro.conv_tile_channels;
}

DirectForm::DirectForm(const ConvJob& job) : DirectForm(job, choose_tiles(job)) {}

DirectForm::DirectForm(const ConvJob& job, const Tiling& tiles)
    : job_(job),
      tiles_(tiles),
      blocks_(choose_blocks(job, tiles)),
      tap_chunks_(job.input.kernel_size, max_chunk_taps),
      stager_(job.micro, job.input, tiles.largest(), tap_chunks_.part_size()),
      has_pairs_(multiplies_pairs(job)),
      channel_chunks_(choose_chunks(job, stager_, has_pairs_)) {}

void DirectForm::run(Array weight, float* /*workspace*/, const Epilogue& epilogue,
                     const Context& context) const {
  const int64_t cycles = blocks_.part_size() * round_up(tiles_.largest().size(), max_lanes) *
                         job_.shape.in_channels * job_.filter_size() / max_lanes;
  run_tasks(context, tiles_.count() * blocks_.count(), cycles, [&](int64_t task) {
    sum(task / blocks_.count(), blocks_[task % blocks_.count()], weight, epilogue);
  });
}

void DirectForm::sum(int64_t tile_index, Range outputs, Array weight,
                     const Epilogue& epilogue) const {
  const ConvInput& input = job_.input;
  const Tile tile = tiles_[tile_index];
  const Repeats in_phases{job_.shape.in_phases(), job_.shape.in_channels};
  const Repeats out_phases{job_.shape.out_phases(), job_.shape.out_channels};
  for (int64_t first = outputs.first; first < outputs.end(); first += blocks_.part_size()) {
    const Range block = intersect(outputs, {first, blocks_.part_size()});
    // Likely this thread's next.
    const int64_t next_tile = tile_index + (block.end() == job_.shape.out_channels ? 1 : 0);
    Task task(*this, tile, block, weight);
    for (int64_t i = 0; i < channel_chunks_.count(); ++i) {
      Prefetcher prefetcher;
      if (i + 1 < channel_chunks_.count()) {
        const Range next = channel_chunks_[i + 1];
        input.prefetch(tile, next, prefetcher, in_phases);
        if (job_.shape.transposed && tap_chunks_.count() == 1) {
          job_.prefetch_weights(job_.filter(weight, block.first, next.first), next.size,
                                block.size * job_.filter_stride(), prefetcher);
        }
      } else {
        for (const Signal& signal : epilogue.touched)
          prefetcher.add(signal, input.type, tile, block, out_phases);
        if (next_tile < tiles_.count())
          input.prefetch(tiles_[next_tile], channel_chunks_[0], prefetcher, in_phases);
      }
      for (int64_t j = 0; j < tap_chunks_.count(); ++j) {
        task.add(channel_chunks_[i], tap_chunks_[j], prefetcher);
      }
    }
    for (int64_t phase = 0; phase < out_phases.count; ++phase) {
      epilogue.finish(tile_index, tile, phase * out_phases.channels + block.first,
                      task.sums(phase));
    }
  }
}

}  // namespace atrous::cpu
