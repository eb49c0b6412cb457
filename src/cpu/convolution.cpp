#include "cpu/convolution.hpp"

#include <array>

#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"

namespace atrous::cpu {
namespace {

constexpr int64_t max_block_channels = 128;
constexpr int64_t max_block_sums = 32768;  // A quarter of a small L2.
constexpr int64_t max_chunk_taps = 128;
constexpr int64_t max_chunk_steps = 256;
constexpr int64_t max_column_floats = 5120;  // What a register tile reads of a chunk stays in L1.

Tiling choose_tiles(const Microkernels& micro, const ConvInput& input, const ConvShape& shape,
                    const Partition& blocks) {
  if (PairedForm::is_faster(input, shape)) {
    return PairedForm::choose_tiles(micro, input, shape, blocks.count());
  }
  constexpr int64_t wanted_tasks = 64;
  constexpr int64_t smallest = 192;
  constexpr int64_t largest = 768;
  const int64_t for_threads = shape.batch * shape.out_length * blocks.count() / wanted_tasks;
  const int64_t size =
      std::clamp(std::min(max_block_sums / blocks.part_size(), for_threads), smallest, largest);
  return {shape.batch,
          shape.out_length,
          {.tile_size = size, .shared_length = 64, .position_multiple = micro.conv_tile_positions}};
}

int64_t chunk_channels(const Microkernels& micro, const Stager& stager, int64_t taps) {
  const int64_t window = micro.conv_tile_positions + line_floats;
  const int64_t column = window + (taps - 1) * std::min(window, stager.tap_stride());
  return std::min(max_column_floats / column, max_chunk_steps / taps);
}

}  // namespace

/// Staged input, and the weights that go with it.
struct Convolution::Chunk {
  Range channels;
  Range taps;
  const float* packed_weights;
  const float* staged;
  const std::int32_t* offsets;
};

Convolution Convolution::forward(const Microkernels& micro, const Problem& problem, Signal x,
                                 const ChannelNorm* norm) {
  return {
      micro,
      forward_input(problem, x, norm),
      {problem.batch, problem.in_channels, problem.out_channels, problem.output_length(), false}};
}

Convolution Convolution::input_gradient(const Microkernels& micro, const Problem& problem,
                                        Signal dy) {
  const ConvInput input{
      .signal = dy,
      .type = problem.type,
      .length = problem.output_length(),
      .kernel_size = problem.kernel_size,
      .dilation = problem.dilation,
      .pad_left = (problem.kernel_size - 1) * problem.dilation - problem.pad_left};
  return {micro,
          input,
          {problem.batch, problem.out_channels, problem.in_channels, problem.length, true}};
}

Convolution::Convolution(const Microkernels& micro, const ConvInput& input, const ConvShape& shape)
    : micro_(micro),
      input_(input),
      shape_(shape),
      blocks_(shape.out_channels, max_block_channels, micro.conv_tile_channels),
      tiles_(choose_tiles(micro, input, shape, blocks_)),
      tap_chunks_(input.kernel_size, max_chunk_taps),
      stager_(micro, input, tiles_.largest(), tap_chunks_.part_size()),
      channel_chunks_(shape.in_channels, chunk_channels(micro, stager_, tap_chunks_.part_size())),
      sums_stride_(padded_stride(tiles_.largest().size())) {
  if (PairedForm::is_faster(input, shape)) paired_.emplace(micro, input, shape, tiles_.largest());
}

int64_t Convolution::packed_weight_count() const {
  return direct_weight_count() + (paired_ ? paired_->packed_count() : 0);
}

int64_t Convolution::direct_weight_count() const {
  return packed_offset({shape_.in_channels, 0}, 0);
}

/// Packed weights are [channel chunk][group of output channels][tap][channel][output channel].
int64_t Convolution::packed_offset(Range channels, int64_t out_channel) const {
  const int64_t padded_outputs = round_up(shape_.out_channels, micro_.conv_tile_channels);
  return (channels.first * padded_outputs + out_channel * channels.size) * input_.kernel_size;
}

void Convolution::pack_weights(Array weight, float* packed, const Context& context) const {
  const int64_t taps = input_.kernel_size;
  const int64_t group = micro_.conv_tile_channels;
  const int64_t groups = ceil_div(shape_.out_channels, group);
  const int64_t cycles = 2 * group * taps * channel_chunks_.part_size();
  run_tasks(context, channel_chunks_.count() * groups, cycles, [&](int64_t task) {
    const Range channels = channel_chunks_[task / groups];
    const int64_t first_output = task % groups * group;
    for (int64_t quad = 0; quad < group; quad += 4) {
      const FourFilters filters(weight, shape_, taps, first_output + quad);
      float* const target = packed + packed_offset(channels, first_output) + quad;
      for (int64_t channel = 0; channel < channels.size; ++channel) {
        for (int64_t tap = 0; tap < taps; ++tap) {
          const FourFilters::Values values = filters.at(channels.first + channel, tap);
          std::copy_n(values.begin(), 4, target + (tap * channels.size + channel) * group);
        }
      }
    }
  });
}

void Convolution::run(Array weight, float* packed_weights, const Epilogue& epilogue,
                      const Context& context) const {
  if (tiles_.count() == 0) return;
  pack_weights(weight, packed_weights, context);
  float* const paired_weights = packed_weights + direct_weight_count();
  if (paired_) paired_->pack_weights(weight, paired_weights, context);

  const int64_t cycles = sum_count() * shape_.in_channels * input_.kernel_size / max_lanes;
  run_tasks(context, tiles_.count() * blocks_.count(), cycles, [&](int64_t task) {
    if (paired_ && paired_->is_accurate(tiles_[task / blocks_.count()], paired_weights)) {
      run_paired_task(*paired_, task, paired_weights, epilogue);
    } else {
      run_task(task, packed_weights, epilogue);
    }
  });
}

int64_t Convolution::sum_count() const {
  return round_up(blocks_.part_size(), micro_.conv_tile_channels) * sums_stride_;
}

void Convolution::run_task(int64_t task, const float* packed_weights,
                           const Epilogue& epilogue) const {
  const int64_t tile_index = task / blocks_.count();
  const int64_t next_tile_index = (task + 1) / blocks_.count();  // Likely this thread's too.
  const Tile tile = tiles_[tile_index];
  const Range block = blocks_[task % blocks_.count()];
  float* const sums =
      thread_scratch(sum_count() + channel_chunks_.part_size() * stager_.channel_stride());
  float* const staged = sums + sum_count();
  std::array<std::int32_t, max_chunk_steps> offsets;

  for (int64_t i = 0; i < channel_chunks_.count(); ++i) {
    Prefetcher prefetcher;
    if (i + 1 < channel_chunks_.count()) {
      input_.prefetch(tile, channel_chunks_[i + 1], prefetcher);
    } else {
      for (const Signal& signal : epilogue.touched)
        prefetcher.add(signal, input_.type, tile, block);
      if (next_tile_index < tiles_.count()) {
        input_.prefetch(tiles_[next_tile_index], channel_chunks_[0], prefetcher);
      }
    }
    for (int64_t j = 0; j < tap_chunks_.count(); ++j) {
      const Chunk chunk{channel_chunks_[i], tap_chunks_[j], packed_weights, staged, offsets.data()};
      stager_.list_offsets(chunk.channels.size, chunk.taps.size, offsets.data());
      stager_.stage(tile, chunk.channels, chunk.taps, staged);
      multiply(tile, block, chunk, sums, prefetcher);
    }
  }
  for (int64_t i = 0; i < block.size; ++i) {
    epilogue.finish(tile_index, tile, block.first + i, sums + i * sums_stride_);
  }
}

void Convolution::run_paired_task(const PairedForm& form, int64_t task, const float* packed_weights,
                                  const Epilogue& epilogue) const {
  const int64_t tile_index = task / blocks_.count();
  const int64_t next_tile_index = (task + 1) / blocks_.count();
  const Tile tile = tiles_[tile_index];
  const Range block = blocks_[task % blocks_.count()];
  // The check of accuracy reads all of a tile's input at once, so each chunk fetches the next's.
  const auto prefetcher_of = [&](Range channels) {
    Prefetcher prefetcher;
    if (next_tile_index != tile_index && next_tile_index < tiles_.count()) {
      input_.prefetch(tiles_[next_tile_index], channels, prefetcher);
    }
    if (channels.end() == shape_.in_channels) {
      for (const Signal& signal : epilogue.touched)
        prefetcher.add(signal, input_.type, tile, block);
    }
    return prefetcher;
  };
  const auto finish = [&](int64_t channel, const float* sums) {
    epilogue.finish(tile_index, tile, channel, sums);
  };
  form.sum(tile, block, packed_weights, std::cref(prefetcher_of), std::cref(finish));
}

void Convolution::multiply(Tile tile, Range block, const Chunk& chunk, float* sums,
                           Prefetcher prefetcher) const {
  const int64_t group = micro_.conv_tile_channels;
  const int64_t channels = chunk.channels.size;
  const float* const weights = chunk.packed_weights + packed_offset(chunk.channels, block.first);
  prefetcher.spread_over(ceil_div(tile.size(), micro_.conv_tile_positions) *
                         ceil_div(block.size, group));
  for (int64_t t = 0; t < tile.size(); t += micro_.conv_tile_positions) {
    const int64_t width = std::min(micro_.conv_tile_positions, tile.size() - t);
    const Range positions =
        tile.samples.size > 1 ? tile.positions : Range{tile.positions.first + t, width};
    const Range taps = intersect(chunk.taps, input_.live_taps(positions));
    ConvTile operands{.weights = nullptr,
                      .input = chunk.staged + t,
                      .offsets = chunk.offsets + (taps.first - chunk.taps.first) * channels,
                      .steps = taps.size * channels,
                      .positions = width,
                      .sums = nullptr,
                      .sums_stride = sums_stride_,
                      .accumulate = chunk.channels.first > 0 || chunk.taps.first > 0};
    for (int64_t i = 0; i < block.size; i += group) {
      operands.weights = weights + (i * input_.kernel_size + taps.first * group) * channels;
      operands.sums = sums + i * sums_stride_ + t;
      prefetcher.advance();
      micro_.conv_tile(operands);
    }
  }
}

}  // namespace atrous::cpu
