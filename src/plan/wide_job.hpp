// What the host tells the wide kernel, and the index arithmetic that both sides share.
//
// A blocked tensor is laid out as the tensor cores read it: (sample, plane, phase, row), where each
// element is a chunk of channels, and position p is in phase p % phases at row p / phases. Its
// channels are filled up with zeros to whole units.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "pass.hpp"
#include "plan/arithmetic.hpp"
#include "plan/layout.hpp"

namespace atrous::wide {

using plan::chunk_bytes;
using std::int64_t;

inline constexpr int block_rows = 64;       ///< Of one matrix instruction.
inline constexpr int unit = 8;              ///< The channels that a thread finishes together.
inline constexpr int item_positions = 128;  ///< What a warp finishes together.

inline constexpr int shared_bytes = 227 * 1024;
inline constexpr int slots = 4;
inline constexpr int slot_bytes = 37 * 1024;
/// Of a plane. Padding is copied from this many rows of zeros.
inline constexpr int max_window_rows = slot_bytes / 2 / chunk_bytes;
/// Copies of zeros start at many places, or all blocks would queue for one line of the L2 cache.
inline constexpr int zero_starts = 128;
inline constexpr int zero_spacing = 512;
inline constexpr int zero_bytes = zero_starts * zero_spacing + max_window_rows * chunk_bytes;

/// A launch runs a layer or a map, and the maps that follow it.
inline constexpr int max_operations = 8;
inline constexpr int max_layer_terms = pass::max_steps;
inline constexpr int max_transfers = 2 * max_operations;
inline constexpr int max_instructions = 4 * max_operations;

/// A map's block has a warp for each unit of its tile.
inline constexpr int map_warps = 4;

/// A tile has positions as rows, and output channels as columns.
struct Shape {
  int blocks;
  int columns;
};
inline constexpr std::array<Shape, 8> shapes{
    {{2, 128}, {2, 96}, {4, 64}, {2, 64}, {1, 64}, {8, 32}, {2, 32}, {1, 32}}};

constexpr int chunk_elements(DataType type) { return chunk_bytes / size_of(type); }
constexpr int planes_of(int64_t channels, DataType type) {
  return static_cast<int>(round_up(channels, unit) / chunk_elements(type));
}

/// The tensor cores drop a float's low bits, so a blocked one is stored half a step further from 0.
/// They then round it, and everything else gets it back exactly.
inline constexpr std::uint32_t half_tf32_step = 0x1000;

/// A layer's taps, dealt out in turn to the phases of its input that they read.
struct Taps {
  int count = 1;
  int phases = 1;
  int most = 1;         ///< Of a phase. The others have one less.
  int full_phases = 1;  ///< Those that have the most.

  static constexpr Taps dealt(int count, int phases) {
    const int most = ceil_div(count, phases);
    return {count, phases, most, count - (most - 1) * phases};
  }
  [[nodiscard]] constexpr int of(int phase) const { return most - (phase >= full_phases); }
  [[nodiscard]] constexpr int before(int phase) const {
    return phase * most - std::max(phase - full_phases, 0);
  }
};

/// Packed weights are (tile of columns, pair of planes, tap, plane, column), with the taps in the
/// order of their phases. A transposed layer's columns are units of channels, each in every phase.
struct WeightLayout {
  int in_channels = 0;
  int out_channels = 0;
  int columns = 0;  ///< Of a tile.
  int pairs = 0;
  Taps taps{};
  /// Of a transposed layer. If its phases differ in their taps, it takes two jobs.
  int out_stride = 1;
  int first_out_phase = 0;
  int out_phases = 1;

  [[nodiscard]] constexpr int all_columns() const {
    return round_up(out_channels, unit) * out_phases;
  }
  [[nodiscard]] constexpr int column_tiles() const { return ceil_div(all_columns(), columns); }
  [[nodiscard]] constexpr int tap_bytes() const { return 2 * columns * chunk_bytes; }
  [[nodiscard]] constexpr int64_t offset_of(int tile, int pair, int tap) const {
    return ((int64_t{tile} * pairs + pair) * taps.count + tap) * tap_bytes();
  }
  [[nodiscard]] constexpr int64_t bytes() const { return offset_of(column_tiles(), 0, 0); }
};

struct Packing {
  Array weight{};
  std::byte* packed = nullptr;
  WeightLayout layout{};
  int kernel_size = 1;
  bool is_transposed = false;

  [[nodiscard]] constexpr int64_t source_of(int output, int input, int tap) const {
    const int64_t filter = is_transposed ? int64_t{input} * layout.out_channels + output
                                         : int64_t{output} * layout.in_channels + input;
    return filter * kernel_size + tap;
  }

  /// A tap's place among the packed ones, and the phase that it gives: perhaps another job's.
  struct Place {
    int tap;
    int phase;
  };
  [[nodiscard]] constexpr Place place_of(int tap) const {
    const Taps& taps = layout.taps;
    if (!is_transposed) return {taps.before(tap % taps.phases) + tap / taps.phases, 0};
    return {taps.count - 1 - tap / layout.out_stride,
            tap % layout.out_stride - layout.first_out_phase};
  }
  [[nodiscard]] constexpr bool has(Place place) const {
    return place.phase >= 0 && place.phase < layout.out_phases;
  }
  [[nodiscard]] constexpr std::byte* chunk_of(int output, int plane, Place place) const {
    const int column = (output / unit * layout.out_phases + place.phase) * unit + output % unit;
    return packed + layout.offset_of(column / layout.columns, plane / 2, place.tap) +
           int64_t{plane % 2 * layout.columns + column % layout.columns} * chunk_bytes;
  }
};

/// A tensor in memory. Its positions count as those of the launch's first result do.
struct Transfer {
  void* data = nullptr;
  // In chunks and between phases if it is blocked, and otherwise in elements.
  int64_t batch_stride = 0;
  int64_t channel_stride = 0;
  Divisor phases{};
  int origin = 0;  ///< The position that is stored first.
  int first = 0;   ///< Only the positions from `first` up to `end` are touched.
  int end = 0;
  bool is_blocked = false;
  bool is_stretched = false;

  [[nodiscard]] constexpr bool has(int position) const {
    return static_cast<unsigned>(position - first) < static_cast<unsigned>(end - first);
  }
  [[nodiscard]] constexpr int64_t plane_stride() const { return channel_stride * phases.value(); }
  [[nodiscard]] constexpr int64_t chunk_at(int sample, int plane, int position) const {
    const auto [row, phase] = phases.divide(position - origin);
    return sample * batch_stride + (plane * phases.value() + phase) * channel_stride + row;
  }
  [[nodiscard]] constexpr int64_t element_at(int sample, int channel, int position) const {
    return sample * batch_stride + channel * channel_stride +
           (is_stretched ? 0 : position - origin);
  }
};

/// A result is finished in registers, beside one earlier result that is kept.
struct Instruction {
  enum class Kind : std::uint8_t {
    activate,
    normalize,
    normalize_positions,
    keep,
    recall,
    add,
    multiply,
    store,
  };

  Kind kind{};
  std::uint8_t index = 0;  ///< Of its terms or its transfer.
  /// A map's `add` and `multiply` apply it to their operand.
  Activation activation{};
};

/// The place of a slot's contents among all pairs and taps.
struct Stage {
  int pair = 0;
  int phase = 0;
  int tap = 0;  ///< Among the phase's.
};

struct Tile {
  int first_row;  ///< Among those of all samples.
  int column_tile;
};

/// What a job multiplies.
struct Product {
  Transfer x{};  ///< Blocked, with as many phases as the layer's stride. Its positions are its own.
  int planes = 0;
  int first_read = 0;  ///< By the first tap of a sample's first row.
  int dilation = 1;
  int row_dilation = 1;  ///< Between a phase's taps.
  pass::Padding padding = pass::Padding::zeros;
  int pad_left = 0;
  int pad_right = 0;

  WeightLayout weights{};
  const std::byte* packed = nullptr;
  const std::byte* zeros = nullptr;

  int shape = 0;
  int stage_pairs = 1;
  Divisor stage_planes{};
  int stage_taps = 1;
  int plane_bytes = 0;

  /// A slot has, for each pair, its weights and its two planes.
  [[nodiscard]] constexpr int weight_bytes() const { return stage_taps * weights.tap_bytes(); }
  [[nodiscard]] constexpr int pair_bytes() const { return weight_bytes() + 2 * plane_bytes; }

  [[nodiscard]] constexpr bool has(Stage stage) const { return stage.phase < weights.taps.phases; }
  [[nodiscard]] constexpr int pairs_of(Stage stage) const {
    return std::min(stage_pairs, weights.pairs - stage.pair);
  }
  [[nodiscard]] constexpr int taps_of(Stage stage) const {
    return std::min(stage_taps, weights.taps.of(stage.phase) - stage.tap);
  }
  [[nodiscard]] constexpr Stage after(Stage stage) const {
    if (stage.pair + stage_pairs < weights.pairs)
      return {stage.pair + stage_pairs, stage.phase, stage.tap};
    if (stage.tap + stage_taps < weights.taps.of(stage.phase))
      return {0, stage.phase, stage.tap + stage_taps};
    return {0, stage.phase + 1, 0};
  }

  /// The position that a pad repeats, or one outside x for zeros.
  [[nodiscard]] constexpr int padded(int position) const {
    const int length = x.end - x.first;
    const bool is_left = position < x.first;
    const int edge = is_left ? x.first : x.end - 1;
    if (position < x.first - pad_left || position >= x.end + pad_right) return position;
    if (padding == pass::Padding::reflect) return 2 * edge - position;
    if (padding == pass::Padding::circular) return position + (is_left ? length : -length);
    return edge;
  }
};

struct Job {
  DataType type = DataType::f32;
  int batch = 0;
  int channels = 0;

  // The samples' rows follow one another, `pitch` apart. Row r gives the positions from
  // first_position + r * out_stride on, one for each of the product's phases.
  int sample_rows = 0;
  Divisor pitch{};
  bool spans_samples = false;  ///< A tile may hold several, whose windows the pitch has room for.
  int first_position = 0;
  int tile_rows = 0;
  int tile_columns = 0;
  Divisor column_tiles{};
  int tiles = 0;
  Divisor out_phases{};
  int weave_bits = 0;  ///< A warp finishes this many doublings of phases together.

  /// Then its first terms add the bias. Otherwise its first transfer gives the values.
  bool multiplies = false;
  int prefetched = -1;  ///< A blocked operand's transfer.
  Product product{};

  int instruction_count = 0;
  int term_count = 0;
  int transfer_count = 0;
  std::array<Instruction, max_instructions> instructions{};
  std::array<Transfer, max_transfers> transfers{};
  std::array<pass::Step, pass::max_steps> terms{};  ///< The steps that have them for each channel.

  [[nodiscard]] constexpr Tile tile(int index) const {
    const auto [row_tile, column_tile] = column_tiles.divide(index);
    return {row_tile * tile_rows, column_tile};
  }

  /// Of a unit of the tile's columns.
  struct Columns {
    int first_channel;
    int phase;
  };
  [[nodiscard]] constexpr Columns columns_of(Tile tile, int unit_index) const {
    const auto [group, phase] =
        out_phases.divide(tile.column_tile * (tile_columns / unit) + unit_index);
    return {group * unit, phase};
  }

  struct Spot {
    int sample;
    int position;
  };
  /// Rows without a result get a position that no transfer has.
  [[nodiscard]] constexpr Spot spot_of(Tile tile, int row, int phase) const {
    const auto [sample, own] = pitch.divide(tile.first_row + row);
    const bool exists = row < tile_rows && sample < batch && own < sample_rows;
    return {sample,
            exists ? first_position + own * product.weights.out_stride + phase : -(1 << 30)};
  }
};

}  // namespace atrous::wide
