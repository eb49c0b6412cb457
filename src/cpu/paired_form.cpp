#include "cpu/paired_form.hpp"

#include <cmath>

#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"

namespace atrous::cpu {
namespace {

constexpr int64_t max_taps = 128;
constexpr int64_t max_dilation = 64;
constexpr int64_t fewest_pairs = 96;
constexpr int64_t max_product_steps = 256;
constexpr int64_t max_column_floats = 5120;  // What a register tile reads of a chunk stays in L1.

// A partner's rounding errors are then at most 2^-18 of any position's magnitude.
constexpr float max_magnitude_ratio = 64;
// With these two, no sum and no difference of inputs can overflow.
constexpr float max_magnitude = 0x1p100F;
constexpr float least_gain = 0x1p-24F;

int64_t chunk_channels(const Microkernels& micro, const ConvInput& input) {
  const int64_t window = micro.conv_tile_positions + line_floats;
  const int64_t tap_pairs = input.kernel_size / 2;
  const int64_t odd_tap = input.kernel_size % 2;
  const int64_t column =
      (1 + odd_tap) * window + (tap_pairs - 1) * std::min(window, input.dilation);
  return std::min(max_column_floats / column, max_product_steps / (tap_pairs + odd_tap));
}

}  // namespace

/// Staged input, and the weights that go with it.
struct PairedForm::Chunk {
  Range channels;
  const float* packed_weights;
  const float* staged;
  const std::int32_t* offsets;
};

bool PairedForm::is_faster(const ConvInput& input, const ConvShape& shape) {
  // The multiplications saved must outweigh splitting each input and merging each output.
  const int64_t channels = std::min({shape.in_channels, shape.out_channels, int64_t{128}});
  const bool saves_enough = channels >= 16 && channels * (input.kernel_size / 2) >= 160;
  // The weights are packed twice, and taps that read only padding are not skipped.
  const int64_t span = (input.kernel_size - 1) * input.dilation;
  const int64_t padding = std::min(span, shape.out_length + span - input.length);
  const bool is_long = shape.batch * shape.out_length >= 2048 &&
                       shape.out_length >= std::max(8 * padding, 2 * fewest_pairs);
  return saves_enough && is_long && input.kernel_size <= max_taps && input.dilation <= max_dilation;
}

Tiling PairedForm::choose_tiles(const Microkernels& micro, const ConvInput& input,
                                const ConvShape& shape, int64_t blocks) {
  // Sums, planes and input share L2, but a wide halo is worth a larger tile.
  const int64_t span = (input.kernel_size - 1) * input.dilation;
  const int64_t most_pairs = 2 * fewest_pairs + std::min<int64_t>(span / 4, 256);
  // Part-filled register tiles waste time, as do a tile's overheads and a last round that leaves
  // some of a typical number of threads idle.
  const auto cost = [&](int64_t pairs) {
    constexpr int64_t threads = 8;
    constexpr int64_t overhead = 16;
    const int64_t tasks = shape.batch * blocks * ceil_div(shape.out_length, 2 * pairs);
    return round_up(tasks, threads) * (round_up(pairs, micro.conv_tile_positions) + overhead);
  };
  int64_t best = round_up(fewest_pairs, input.dilation);
  for (int64_t pairs = best; pairs <= most_pairs; pairs += input.dilation) {
    if (cost(pairs) < cost(best)) best = pairs;
  }
  return {shape.batch,
          shape.out_length,
          {.tile_size = 2 * best, .shared_length = 0, .position_multiple = 2 * best}};
}

PairedForm::PairedForm(const Microkernels& micro, const ConvInput& input, const ConvShape& shape,
                       Tile largest)
    : micro_(micro),
      input_(input),
      shape_(shape),
      slots_(input.kernel_size + ceil_div(input.kernel_size, 2)),
      sums_stride_(padded_stride(pairs_in(largest))),
      plane_stride_(padded_stride(pairs_in(largest) + input.kernel_size / 2 * input.dilation)),
      channel_stride_(pair_planes * plane_stride_ + line_floats),
      chunks_(shape.in_channels, chunk_channels(micro, input)) {}

Range PairedForm::slots_of(Product product) const {
  const int64_t own = ceil_div(input_.kernel_size, 2);
  if (product == shared) return {own, slots_ - 2 * own};
  return {product == first_only ? 0 : slots_ - own, own};
}

int64_t PairedForm::pairs_in(Tile tile) const {
  return round_up(tile.size(), 2 * input_.dilation) / 2;
}

Range PairedForm::window_of(Tile tile) const {
  return {tile.positions.first - input_.pad_left,
          2 * pairs_in(tile) + (input_.kernel_size - 1) * input_.dilation};
}

int64_t PairedForm::packed_count() const { return packed_offset({shape_.in_channels, 0}, 0); }

/// First comes each input channel's gain, which is the sum of its weights' magnitudes. The weights
/// follow as [channel chunk][group of output channels][slot][channel][output channel].
int64_t PairedForm::packed_offset(Range channels, int64_t out_channel) const {
  const int64_t padded_outputs = round_up(shape_.out_channels, micro_.conv_tile_channels);
  return round_up(shape_.in_channels, line_floats) +
         (channels.first * padded_outputs + out_channel * channels.size) * slots_;
}

void PairedForm::pack_weights(Array weight, float* packed, const Context& context) const {
  run_tasks(context, chunks_.count(), 2 * shape_.out_channels * slots_ * chunks_.part_size(),
            [&](int64_t chunk) { pack_chunk(weight, chunks_[chunk], packed); });
}

void PairedForm::pack_chunk(Array weight, Range channels, float* packed) const {
  const int64_t taps = input_.kernel_size;
  const int64_t group = micro_.conv_tile_channels;
  const int64_t slot_stride = channels.size * group;
  const int64_t to_shared = slots_of(shared).first * slot_stride;
  const int64_t to_second = slots_of(second_only).first * slot_stride;
  float* const gains = packed + channels.first;
  std::fill_n(gains, channels.size, least_gain);
  for (int64_t output = 0; output < round_up(shape_.out_channels, group); output += 4) {
    const FourFilters filters(weight, shape_, taps, output);
    float* const start = packed + packed_offset(channels, output / group * group) + output % group;
    for (int64_t channel = 0; channel < channels.size; ++channel) {
      float* target = start + channel * group;
      FourFilters::Values gain{};
      for (int64_t tap = 0; tap < taps; tap += 2, target += slot_stride) {
        const FourFilters::Values v = filters.at(channels.first + channel, tap);
        const FourFilters::Values w =
            filters.at(channels.first + channel, std::min(tap + 1, taps - 1));
        FourFilters::Values both{};
        for (int64_t i = 0; i < 4; ++i) {
          both[i] = v[i] + w[i];
          gain[i] += std::abs(v[i]) + std::abs(w[i]);
        }
        std::copy_n(v.begin(), 4, target);
        std::copy_n(w.begin(), 4, target + to_second);
        if (tap + 1 < taps) std::copy_n(both.begin(), 4, target + to_shared);
      }
      gains[channel] += gain[0] + gain[1] + gain[2] + gain[3];
    }
  }
}

bool PairedForm::is_accurate(Tile tile, const float* packed) const {
  const Tile inside{tile.samples, intersect({0, input_.length}, window_of(tile))};
  if (inside.size() == 0) return false;
  float* const magnitudes = thread_scratch(inside.size() + max_lanes);
  std::fill_n(magnitudes, inside.size() + max_lanes, 0.0F);
  for (int64_t channel = 0; channel < shape_.in_channels; ++channel) {
    micro_.add_magnitudes(inside.shape(input_.type), inside.of(input_.signal, input_.type, channel),
                          input_.prologue(channel), packed[channel], magnitudes);
  }
  // A NaN fails the comparison, wherever it is.
  const float least = *std::min_element(magnitudes, magnitudes + inside.size());
  const float limit = std::min(max_magnitude, max_magnitude_ratio * least);
  return std::all_of(magnitudes, magnitudes + inside.size(),
                     [&](float magnitude) { return magnitude <= limit; });
}

void PairedForm::list_offsets(int64_t channels, std::int32_t* offsets) const {
  const int64_t tap_pairs = input_.kernel_size / 2;
  const auto list = [&](PairPlane plane, int64_t pair) {
    const int64_t start = plane * plane_stride_ + pair * input_.dilation;
    for (int64_t channel = 0; channel < channels; ++channel) {
      *offsets++ = static_cast<std::int32_t>(start + channel * channel_stride_);
    }
  };
  const bool has_odd_tap = input_.kernel_size % 2 == 1;
  for (int64_t pair = 0; pair < tap_pairs; ++pair) list(plane_a_minus_b, pair);
  if (has_odd_tap) list(plane_a, tap_pairs);
  for (int64_t pair = 0; pair < tap_pairs; ++pair) list(plane_b, pair);
  for (int64_t pair = 0; pair < tap_pairs; ++pair) list(plane_c_minus_b, pair);
  if (has_odd_tap) list(plane_b, tap_pairs);
}

void PairedForm::sum(Tile tile, Range block, const float* packed,
                     const std::function<Prefetcher(Range channels)>& prefetcher_of,
                     const Finish& finish) const {
  const int64_t sum_count = round_up(block.size, micro_.conv_tile_channels) * 3 * sums_stride_;
  const int64_t row_count = 2 * plane_stride_;
  float* const sums = thread_scratch(sum_count + row_count + chunks_.part_size() * channel_stride_);
  float* const row = sums + sum_count;
  float* const staged = row + row_count;
  std::array<std::int32_t, 3 * max_product_steps> offsets;

  const int64_t pairs = pairs_in(tile);
  const Range window = window_of(tile);
  for (int64_t i = 0; i < chunks_.count(); ++i) {
    const Range channels = chunks_[i];
    if (i == 0 || channels.size != chunks_.part_size()) list_offsets(channels.size, offsets.data());
    for (int64_t j = 0; j < channels.size; ++j) {
      input_.stage(micro_, {tile.samples, window}, channels.first + j, row);
      micro_.split_pairs(row, input_.dilation, pairs + input_.kernel_size / 2 * input_.dilation,
                         staged + j * channel_stride_, plane_stride_);
    }
    multiply(pairs, block, {channels, packed, staged, offsets.data()}, sums,
             prefetcher_of(channels));
  }
  for (int64_t i = 0; i < block.size; ++i) {
    micro_.merge_pairs(sums + i * 3 * sums_stride_, sums_stride_, input_.dilation, pairs, row);
    finish(block.first + i, row);
  }
}

void PairedForm::multiply(int64_t pairs, Range block, const Chunk& chunk, float* sums,
                          Prefetcher prefetcher) const {
  const int64_t group = micro_.conv_tile_channels;
  const int64_t channels = chunk.channels.size;
  const float* const weights = chunk.packed_weights + packed_offset(chunk.channels, block.first);
  prefetcher.spread_over(3 * ceil_div(pairs, micro_.conv_tile_positions) *
                         ceil_div(block.size, group));
  for (const Product product : products) {
    const Range slots = slots_of(product);
    for (int64_t t = 0; t < pairs; t += micro_.conv_tile_positions) {
      ConvTile operands{.weights = nullptr,
                        .input = chunk.staged + t,
                        .offsets = chunk.offsets + slots.first * channels,
                        .steps = slots.size * channels,
                        .positions = std::min(micro_.conv_tile_positions, pairs - t),
                        .sums = nullptr,
                        .sums_stride = 3 * sums_stride_,
                        .accumulate = chunk.channels.first > 0};
      for (int64_t i = 0; i < block.size; i += group) {
        operands.weights = weights + (i * slots_ + slots.first * group) * channels;
        operands.sums = sums + (i * 3 + product) * sums_stride_ + t;
        prefetcher.advance();
        micro_.conv_tile(operands);
      }
    }
  }
}

}  // namespace atrous::cpu
