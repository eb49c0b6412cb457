#include "cpu/direct_form.hpp"

#include <utility>

#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"

namespace atrous::cpu {
namespace {

constexpr int64_t max_block_channels = 128;
constexpr int64_t max_block_sums = 32768;  // A quarter of a small L2.
constexpr int64_t max_chunk_taps = 128;
constexpr int64_t max_chunk_steps = 256;
constexpr int64_t max_column_floats = 5120;  // What a register tile reads of a chunk stays in L1.

Tiling choose_tiles(const ConvJob& job) {
  constexpr int64_t wanted_tasks = 64;
  // Each tile reads all weights anew, and a wide layer has blocks to share among threads.
  const int64_t smallest = job.shape.out_channels > max_block_channels ? 384 : 192;
  constexpr int64_t largest = 768;
  const ConvShape& shape = job.shape;
  const Partition blocks(shape.out_channels, max_block_channels);
  const int64_t for_threads = shape.batch * shape.out_length * blocks.count() / wanted_tasks;
  const int64_t size =
      std::clamp(std::min(max_block_sums / blocks.part_size(), for_threads), smallest, largest);
  const int64_t multiple = job.micro.conv_tile_positions;
  return {shape.batch,
          shape.out_length,
          {.tile_size = size, .shared_length = 64, .position_multiple = multiple}};
}

/// Each block stages the input anew, so they are small only where tasks would be too few.
Partition choose_blocks(const ConvJob& job, const Tiling& tiles) {
  constexpr int64_t wanted_tasks = 4;
  const int64_t outputs = job.shape.out_channels;
  const int64_t smallest = job.input.kernel_size < 3 ? 64 : 32;
  const int64_t for_threads = ceil_div(outputs * tiles.count(), wanted_tasks);
  const int64_t for_cache = 2 * max_block_sums / tiles.largest().size();
  return {outputs, std::clamp(std::min(for_threads, for_cache), smallest, max_block_channels),
          job.micro.conv_tile_channels};
}

Partition choose_chunks(const ConvJob& job, const Stager& stager, bool has_pairs) {
  const int64_t channels = job.shape.in_channels;
  const int64_t taps = job.input.kernel_size;
  if (taps > max_chunk_taps) return {channels, 1};
  if (has_pairs) {
    const int64_t steps = 2 * max_column_floats / job.micro.conv_tile_positions;
    return {channels, std::max<int64_t>(std::min(steps, max_chunk_steps) / taps / 2, 1) * 2, 2};
  }
  const int64_t window = job.micro.conv_tile_positions + line_floats;
  const int64_t column = window + (taps - 1) * std::min(window, stager.tap_stride());
  return {channels, std::min(max_column_floats / column, max_chunk_steps / taps)};
}

}  // namespace

/// Sums one block of outputs over one tile.
class DirectForm::Task {
 public:
  Task(const DirectForm& form, Tile tile, Range block, Array weight);

  void add(Range channels, Range taps, Prefetcher prefetcher);
  [[nodiscard]] ChannelSums sums() const { return {sums_, block_.size, sums_stride_}; }

 private:
  /// A chunk's weights as words. Strides count words, but for pairs that run along a filter.
  struct Weights {
    const std::byte* data;
    const void* next;  // What follows the last output's.
    int64_t output_stride;
    int64_t channel_stride;
  };

  [[nodiscard]] Weights forward_weights(Range channels, Range taps) const;
  [[nodiscard]] Weights transposed_weights(Range channels, Range taps) const;
  void list_steps(int64_t channels, int64_t taps, Range live, const Weights& weights);

  const DirectForm& form_;
  const ConvJob& job_;
  const Microkernels& micro_;
  Tile tile_;
  Range block_;
  Array weight_;
  int64_t sums_stride_;

  float* sums_;
  float* staged_;
  float* staged_weights_;
  float* column_words_;

  // The steps of a chunk of this many channels and taps, of which these read more than padding.
  std::array<int64_t, 4> listed_{};
  int64_t step_count_ = 0;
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
      sums_stride_(padded_stride(tile.size())) {
  const int64_t channels = form.channel_chunks_.part_size();
  const int64_t taps = form.tap_chunks_.part_size();
  const int64_t sums = round_up(block.size, micro_.conv_tile_channels) * sums_stride_;
  const int64_t staged = channels * form.stager_.channel_stride();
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
            job_.weight_stride() / values_in_word, taps.size};
  }
  const int64_t length = channels.size * taps.size;
  const int64_t stride = padded_stride(length);
  job_.stage_weights(first, block_.size, length, staged_weights_, stride);
  if (form_.has_pairs_) micro_.bf16->narrow(staged_weights_, block_.size * stride, staged_weights_);
  return {reinterpret_cast<const std::byte*>(staged_weights_), staged_weights_,
          stride / values_in_word, taps.size};
}

/// In place, the rows of a chunk would often fall into the same sets of a cache.
DirectForm::Task::Weights DirectForm::Task::transposed_weights(Range channels, Range taps) const {
  const int64_t kernel_size = job_.input.kernel_size;
  const int64_t length = block_.size * taps.size;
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
  return {reinterpret_cast<const std::byte*>(staged_weights_), staged_weights_, taps.size, stride};
}

void DirectForm::Task::list_steps(int64_t channels, int64_t taps, Range live,
                                  const Weights& weights) {
  const std::array wanted{channels, taps, live.first, live.size};
  if (std::exchange(listed_, wanted) == wanted) return;
  const Stager& stager = form_.stager_;
  const bool transposed = job_.shape.transposed;
  const auto word_of = [&](int64_t row, int64_t tap) {
    return row * weights.channel_stride + (transposed ? taps - 1 - tap : tap);
  };
  int64_t count = 0;
  const auto add_step = [&](int64_t input, int64_t word) {
    const int64_t upcoming =
        (count & (micro_.conv_tile_channels - 1)) * weights.output_stride + word;
    steps_[count++] = {static_cast<std::int32_t>(input), static_cast<std::int32_t>(word),
                       static_cast<std::uint32_t>(upcoming * sizeof(float))};
  };
  const auto add_pair = [&](std::int32_t first, std::int32_t second, int64_t word) {
    pair_offsets_[2 * count] = first;
    pair_offsets_[2 * count + 1] = second;
    add_step(count * micro_.conv_tile_positions, word);
  };

  if (form_.has_pairs_ && !transposed) {
    // A word holds neighbours in memory: two taps, or a channel's last and the next one's first.
    const auto is_live = [&](int64_t tap) { return tap >= live.first && tap < live.end(); };
    for (int64_t channel = 0, tap = 0; channel < channels;) {
      const bool wraps = tap + 1 == taps;
      const int64_t next_channel = wraps ? channel + 1 : channel;
      const int64_t next_tap = wraps ? 0 : tap + 1;
      if (is_live(tap) || is_live(next_tap)) {
        add_pair(stager.offset(channel, tap), stager.offset(next_channel, next_tap),
                 word_of(channel, tap) / 2);
      }
      channel = next_tap + 1 == taps ? next_channel + 1 : next_channel;
      tap = next_tap + 1 == taps ? 0 : next_tap + 1;
    }
  } else {
    for (int64_t channel = 0; channel < channels; channel += form_.has_pairs_ ? 2 : 1) {
      for (int64_t tap = live.first; tap < live.end(); ++tap) {
        if (form_.has_pairs_) {
          add_pair(stager.offset(channel, tap), stager.offset(channel + 1, tap),
                   word_of(channel / 2, tap));
        } else {
          add_step(stager.offset(channel, tap), word_of(channel, tap));
        }
      }
    }
  }
  step_count_ = count;
}

void DirectForm::Task::add(Range channels, Range taps, Prefetcher prefetcher) {
  form_.stager_.stage(tile_, channels, taps, staged_);
  const Weights weights =
      job_.shape.transposed ? transposed_weights(channels, taps) : forward_weights(channels, taps);
  const auto multiply = form_.has_pairs_ ? micro_.bf16->conv_tile : micro_.conv_tile;
  const int64_t group = micro_.conv_tile_channels;
  const int64_t column = micro_.conv_tile_positions;
  prefetcher.spread_over(ceil_div(tile_.size(), column) * ceil_div(block_.size, group));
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
    ConvTile operands{.weights = nullptr,
                      .weight_stride = weights.output_stride,
                      .upcoming = nullptr,
                      .rows = 0,
                      .input = form_.has_pairs_ ? column_words_ : staged_ + t,
                      .steps = steps_.data(),
                      .step_count = step_count_,
                      .positions = width,
                      .sums = nullptr,
                      .sums_stride = sums_stride_,
                      .accumulate = channels.first > 0 || taps.first > 0};
    for (int64_t i = 0; i < block_.size; i += group) {
      operands.weights = weights.data + i * weights.output_stride * sizeof(float);
      operands.upcoming = i + group < block_.size
                              ? weights.data + (i + group) * weights.output_stride * sizeof(float)
                              : weights.next;
      operands.rows = block_.size - i;
      operands.sums = sums_ + i * sums_stride_ + t;
      prefetcher.advance();
      multiply(operands);
    }
  }
}

bool DirectForm::multiplies_pairs(const ConvJob& job) {
  const int64_t taps = job.input.kernel_size;
  const int64_t run = job.shape.transposed ? job.shape.in_channels : job.weight_stride();
  // Pairing the input costs as much as multiplying it for a few outputs.
  return job.micro.bf16 != nullptr && job.input.type == DataType::bf16 && run % 2 == 0 &&
         taps <= max_chunk_taps && job.shape.out_channels > job.micro.conv_tile_channels;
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
                         job_.shape.in_channels * job_.input.kernel_size / max_lanes;
  run_tasks(context, tiles_.count() * blocks_.count(), cycles, [&](int64_t task) {
    sum(task / blocks_.count(), blocks_[task % blocks_.count()], weight, epilogue);
  });
}

void DirectForm::sum(int64_t tile_index, Range outputs, Array weight,
                     const Epilogue& epilogue) const {
  const ConvInput& input = job_.input;
  const Tile tile = tiles_[tile_index];
  for (int64_t first = outputs.first; first < outputs.end(); first += blocks_.part_size()) {
    const Range block = intersect(outputs, {first, blocks_.part_size()});
    // Likely this thread's next.
    const int64_t next_tile = tile_index + (block.end() == job_.shape.out_channels ? 1 : 0);
    Task task(*this, tile, block, weight);
    for (int64_t i = 0; i < channel_chunks_.count(); ++i) {
      Prefetcher prefetcher;
      if (i + 1 < channel_chunks_.count()) {
        const Range next = channel_chunks_[i + 1];
        input.prefetch(tile, next, prefetcher);
        if (job_.shape.transposed) {
          job_.prefetch_weights(job_.filter(weight, block.first, next.first), next.size,
                                block.size * input.kernel_size, prefetcher);
        }
      } else {
        for (const Signal& signal : epilogue.touched)
          prefetcher.add(signal, input.type, tile, block);
        if (next_tile < tiles_.count())
          input.prefetch(tiles_[next_tile], channel_chunks_[0], prefetcher);
      }
      for (int64_t j = 0; j < tap_chunks_.count(); ++j) {
        task.add(channel_chunks_[i], tap_chunks_[j], prefetcher);
      }
    }
    epilogue.finish(tile_index, tile, block.first, task.sums());
  }
}

}  // namespace atrous::cpu
