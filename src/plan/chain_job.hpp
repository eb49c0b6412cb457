// One launch of the chain kernel as plain data, and its index arithmetic.
//
// A block takes one tile through all the steps of a chain. A tile is a row of cells: positions of
// one sample that lie `stride` apart. A step's result for a cell stays in the same register from
// step to step, so that a residual needs no move. The cells at both ends are a halo.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "atrous/layer.hpp"
#include "host_device.hpp"
#include "plan/arithmetic.hpp"

namespace atrous::chain {

// The matrix instruction's shape. With `fold` 1, its rows are 64 channels and a column is a cell.
// With `fold` 2, they are 32 channels twice, and a column is two cells.
inline constexpr int rows = 64;
inline constexpr int depth = 16;
inline constexpr int group_columns = 32;  ///< A step takes only the groups that it needs.
inline constexpr int groups = 6;
inline constexpr int columns = groups * group_columns;

inline constexpr int max_steps = 12;
inline constexpr int max_transfers = 8;
inline constexpr int max_pointwise = 18;
inline constexpr int max_fills = 128;
inline constexpr int max_stride = 4096;

// Shared memory: a ring of weights, the operand, and a few words. Two blocks share a
// multiprocessor.
inline constexpr int ring_bytes = 60 * 1024;
inline constexpr int max_slots = 3;
inline constexpr int operand_bytes = 52 * 1024;
inline constexpr int shared_bytes = ring_bytes + operand_bytes + 1024;

/// From `first` up to, not including, `end`.
struct Cells {
  int first = 0;
  int end = 0;

  [[nodiscard]] constexpr bool is_empty() const { return end <= first; }
  [[nodiscard]] constexpr bool holds(int cell) const { return cell >= first && cell < end; }
};

constexpr Cells intersection(Cells a, Cells b) {
  const Cells both{std::max(a.first, b.first), std::min(a.end, b.end)};
  return both.is_empty() ? Cells{} : both;
}

struct Tile {
  int sample = 0;
  int residue = 0;  ///< Its positions lie this far to the right of those of the first tile,
  int start = 0;    ///< and this many cells.
};

/// A position, as so many cells and positions to the right of the first tile's first cell.
struct Bound {
  int cells = 0;
  int positions = 0;

  static constexpr Bound at(std::int64_t distance, int stride) {
    constexpr std::int64_t far = std::int64_t{1} << 29;
    const std::int64_t positions = (distance % stride + stride) % stride;
    return {static_cast<int>(std::clamp((distance - positions) / stride, -far, far)),
            static_cast<int>(positions)};
  }
  /// The tile's first cell that does not lie before the position.
  [[nodiscard]] constexpr int cell_in(Tile tile) const {
    return cells - tile.start + (positions > tile.residue ? 1 : 0);
  }
};

struct Bounds {
  Bound first;
  Bound end;

  [[nodiscard]] constexpr Cells cells_in(Tile tile) const {
    return {first.cell_in(tile), end.cell_in(tile)};
  }
};

/// A head is a layer with this many output channels at most.
inline constexpr int head_channels = 8;

enum class Form : std::uint8_t {
  plain,
  /// A head's taps are shared out among levels of rows, whose sums are added afterwards.
  stacked,
  /// A pointwise head, in float32.
  exact,
};

/// Packed weights are blocks of `rows / fold` output channels, each for one tap or all zeros.
/// A turn multiplies `fold` consecutive blocks by the operand at one offset. Folded, the first
/// block serves the odd cells and the second the even ones:
///
///     adjacent taps   0 w0 w1 w2 0      offsets 0, 1, 2, 3
///     spaced taps     0 w0 0 w1 0 w2 0  offsets 0, 1, s, s + 1, 2 s, 2 s + 1
struct WeightLayout {
  int fold = 1;
  int taps = 1;     ///< Of each level.
  int spacing = 1;  ///< In cells.
  int slices = 1;   ///< Of `depth` input channels: 1, 2 or 4.
  int kernel_size = taps;
  int levels = 1;

  bool operator==(const WeightLayout&) const = default;

  static constexpr int slices_of(int channels) {
    return channels <= 2 * depth ? ceil_div(channels, depth) : 4;
  }
  static constexpr WeightLayout of(const Layer& layer, int fold, int stride, Form form) {
    const auto kernel_size = static_cast<int>(layer.kernel_size);
    const int room = form == Form::stacked ? rows / fold / static_cast<int>(layer.out_channels) : 1;
    const int taps = ceil_div(kernel_size, room);
    return {.fold = fold,
            .taps = taps,
            .spacing = layer.kernel_size == 1 ? 1 : static_cast<int>(layer.dilation / stride),
            .slices = slices_of(static_cast<int>(layer.in_channels)),
            .kernel_size = kernel_size,
            .levels = ceil_div(kernel_size, taps)};
  }

  [[nodiscard]] constexpr int span() const { return (kernel_size - 1) * spacing; }
  [[nodiscard]] constexpr int turns() const { return spacing == 1 ? taps + fold - 1 : taps * fold; }
  [[nodiscard]] constexpr int instructions() const { return turns() * slices; }
  [[nodiscard]] constexpr int blocks() const { return turns() + fold - 1; }
  /// From a turn's offset to the next one's.
  [[nodiscard]] constexpr int advance_after(int turn) const {
    if (fold == 1) return spacing;
    return turn % 2 == 0 ? 1 : std::max(spacing - 1, 1);
  }
  /// The last level ends with the kernel, so it can start with taps that the one before it has.
  [[nodiscard]] constexpr int first_tap_of(int level) const {
    return std::min(level * taps, kernel_size - taps);
  }
  /// Negative for zeros.
  [[nodiscard]] constexpr int tap_of(int block, int level) const {
    int tap = block;
    if (fold == 2) tap = spacing == 1 ? block - 1 : block % 2 == 1 ? block / 2 : -1;
    const int of_kernel = first_tap_of(level) + tap;
    return tap < taps && of_kernel >= level * taps && level < levels ? of_kernel : -1;
  }

  // A block is made of 8 x 8 matrices of fp16, with those of the same output channels together.
  [[nodiscard]] constexpr int eight_rows_bytes() const { return slices * 256; }
  [[nodiscard]] constexpr int block_bytes() const { return rows / 8 / fold * eight_rows_bytes(); }
  /// Of the input channels from `8 * octet` on.
  [[nodiscard]] constexpr int byte_of(int block, int row, int octet) const {
    return block * block_bytes() + row / 8 * eight_rows_bytes() + octet * 128 + row % 8 * 16;
  }
  [[nodiscard]] constexpr int bytes_of(int turn_count) const {
    return (turn_count + fold - 1) * block_bytes();
  }
  /// How often it fills a slot of a ring with so many, and the turns of each fill but the last.
  [[nodiscard]] constexpr int fills(int slots) const {
    return ceil_div(turns(), ring_bytes / slots / block_bytes() - (fold - 1));
  }
  [[nodiscard]] constexpr int turns_per_fill(int slots) const {
    return ceil_div(turns(), fills(slots));
  }
};

/// What a step needs of an input channel, and of the output channel with the same number.
struct alignas(16) Channel {
  // The norm, times a power of two that makes the channels alike in size. `unit` undoes that.
  float mean;
  float scale;
  float shift;
  float weight_unit;  ///< Undoes the packed weights' power of two. NaN if fp16 cannot hold them.
  float unit;
  float bias;
};

/// A packed layer is its channels, and then its blocks.
inline constexpr int channel_table_bytes = rows * int{sizeof(Channel)};
constexpr int packed_bytes(const WeightLayout& layout) {
  return channel_table_bytes + layout.blocks() * layout.block_bytes();
}

/// Between chains, a tensor can be interleaved: fp32, with each position's channels together, so
/// that any stride reads whole sectors.
constexpr int interleaved_width(int channels) { return round_up(channels, depth); }

/// A load or a store of some cells.
struct Transfer {
  MutableSignal signal;     ///< If interleaved, the channel stride is unused.
  std::int64_t origin = 0;  ///< Where the first tile's first cell would be in a row.
  int channels = 0;
  bool is_interleaved = false;
  Cells window;
  Bounds stored;

  [[nodiscard]] constexpr Cells cells_in(Tile tile) const {
    return intersection(window, stored.cells_in(tile));
  }
  [[nodiscard]] constexpr std::int64_t first_position(Tile tile, int stride) const {
    return origin + tile.residue + std::int64_t{tile.start} * stride;
  }
};

/// How a step uses the two sets of registers, `values` and `kept`, which both start as the chain's
/// input. The operand comes from `values`, and the result goes there.
struct Moves {
  bool keeps = false;      ///< kept = values
  bool recalls = false;    ///< values = kept
  bool adds_kept = false;  ///< After the step's load, if any, `kept` is the residual.
};

/// A leaky ReLU with a slope of 0 to 1. With u = x * gain, it is u + abs(u) * tilt.
struct Leak {
  float slope = 1;
  float gain = (1 + slope) / 2;
  float tilt = (1 - slope) / (1 + slope);
};

/// A leaky ReLU's gate is a bit for each value: whether its gradient passes unchanged. A forward
/// pass records them, and a backward pass replays them in place of its own activations.
enum class Gating : std::uint8_t { none, records, replays };

/// Gates lie in words of so many channels, as [sample][word][position].
inline constexpr int gate_channels = 16;
constexpr std::int64_t gate_words(std::int64_t batch, std::int64_t channels, std::int64_t length) {
  return batch * ceil_div(channels, gate_channels) * length;
}

/// Those of one activation.
struct Gates {
  std::int64_t origin = 0;  ///< Where the first tile's first cell would be among the job's words.
  Bounds stored;
  int length = 0;
  int channels = 0;  ///< 0 if there are none.
  float slope = 1;

  [[nodiscard]] constexpr bool exist() const { return channels > 0; }
  [[nodiscard]] constexpr std::int64_t word_of(Tile tile, int stride, int channel, int cell) const {
    return origin + gate_words(tile.sample, channels, length) +
           std::int64_t{channel / gate_channels} * length + tile.residue +
           std::int64_t{tile.start + cell} * stride;
  }
};

struct StepGates {
  Gates pre;
  Gates mid;
};

/// What a step does to each value, beyond its layer's own norm and leaky ReLUs.
struct Pointwise {
  enum class Kind : std::uint8_t { activate, scale, mask };

  Kind kind = Kind::activate;
  bool shares_weights = false;
  DataType type = DataType::f32;
  DataType beta_type = DataType::f32;
  Activation activation;
  float factor = 1;
  float offset = 0;
  /// An activation's weights, or where the first tile's first cell would be in a mask.
  const void* data = nullptr;
  const void* beta_data = nullptr;
  std::int64_t batch_stride = 0;  ///< Of a mask.

  [[nodiscard]] constexpr Array weight() const { return {data, type}; }
  [[nodiscard]] constexpr Array beta() const { return {beta_data, beta_type}; }
  /// From the tile's first cell on.
  [[nodiscard]] ATROUS_INLINE Array mask_in(Tile tile, int stride) const {
    const std::int64_t first =
        tile.sample * batch_stride + tile.residue + std::int64_t{tile.start} * stride;
    return {static_cast<const std::byte*>(data) + first * size_of(type), type};
  }
};

/// Where a step's operations start in the list. Each run follows the layer's part named beside it.
struct StepPointwise {
  std::uint8_t pre = 0;   ///< The norm.
  std::uint8_t mid = 0;   ///< `mid`.
  std::uint8_t post = 0;  ///< The residual and `post`.
  std::uint8_t end = 0;
  bool fades = false;  ///< One of the first run takes negative values ever nearer to zero.
};

struct PointwiseList {
  StepPointwise of_steps[max_steps];
  Pointwise list[max_pointwise];
};

inline constexpr std::int8_t no_transfer = -1;

/// What the kernel reads on every step. It is small, to stay in the constant cache.
struct Step {
  Moves moves;
  Form form = Form::plain;
  bool leaves_sums = false;  ///< Only the next step reads the result, and adds the bias itself.
  std::int8_t load = no_transfer;  ///< Into `kept`.
  std::int8_t store = no_transfer;
  std::int8_t slices = 0;
  Leak pre;
  Activation mid;
  Activation post;
  int packed = 0;  ///< From the start of the chain's packed weights.
  int next_packed = 0;
  int shift = 0;  ///< From a result's cell to that of its first tap.
  int turns = 0;
  int turns_per_fill = 0;
  int advances[2]{};  ///< After even turns and odd ones.
};

/// What it reads once a tile, or only for operands that fp16 cannot hold.
struct StepDetails {
  Cells window;   ///< The results that a tile needs for its own cells,
  Bounds needed;  ///< and those that the network needs.
  Bounds input;   ///< Outside these lies padding.
  Cells taps;     ///< From a result's cell to its first tap, and to just past its last.

  WeightLayout layout;
  int in_channels = 0;
  int out_channels = 0;
  Array weight;
};

/// One copy of packed weights to a slot of the ring, in units of 256 bytes.
struct Fill {
  static constexpr int unit = 256;

  std::uint16_t start = 0;
  std::uint16_t size = 0;
};

/// A step's share of one tile. All other cells may hold anything.
struct StepCells {
  Cells results;
  Cells inputs;          ///< The operand is zero outside these.
  int input_groups = 0;  ///< They include the cells that only meet zero weights.
  int result_groups = 0;

  static constexpr StepCells of(const StepDetails& step, Tile tile, int fold) {
    const Cells results = intersection(step.window, step.needed.cells_in(tile));
    if (results.is_empty()) return {};
    const Cells read{results.first + step.taps.first, results.end - 1 + step.taps.end};
    // The last level's sums lie at its first tap.
    const int end =
        results.end + step.layout.first_tap_of(step.layout.levels - 1) * step.layout.spacing;
    return {.results = results,
            .inputs = intersection(read, step.input.cells_in(tile)),
            .input_groups = ceil_div(read.end + fold - 1, group_columns * fold),
            .result_groups = ceil_div(end, group_columns * fold)};
  }
};

struct Job {
  DataType type = DataType::f32;  ///< Of the tensors that are not interleaved.
  int fold = 1;
  int first_sample = 0;
  int tiles = 0;
  /// It shares no tensor's samples with the launch before it, so it can fill that one's last round.
  bool is_independent = false;
  Divisor stride;
  Divisor tiles_per_class;
  int own_cells = 0;  ///< Of each tile.
  int step_count = 0;
  int transfer_count = 0;
  int slots = 0;  ///< Two if each step then fills only one.
  int slot_bytes = 0;
  int fill_count = 0;
  const std::byte* packed = nullptr;
  Step steps[max_steps];
  Fill fills[max_fills];
  StepDetails details[max_steps];
  Transfer transfers[max_transfers];  ///< The first loads the first step's operand.
  Gating gating = Gating::none;
  bool has_pointwise = false;  ///< Only without gating.
  std::uint16_t* gate_words = nullptr;
  union {
    StepGates gates[max_steps];
    PointwiseList pointwise;
  };

  constexpr Job() : gates{} {}

  /// Neighbouring tiles share cache lines.
  [[nodiscard]] constexpr Tile tile(int index) const {
    const auto [rest, residue] = stride.divide(index);
    const auto [sample, along] = tiles_per_class.divide(rest);
    return {first_sample + sample, residue, along * own_cells};
  }

  /// The part of a step's cells whose gates a tile records. It leaves an overlap to the next tile.
  [[nodiscard]] constexpr StepCells recorded(const StepDetails& step, Tile tile) const {
    StepCells cells = StepCells::of(step, tile, fold);
    const int next = step.window.first + own_cells;
    if (tile.start + own_cells < tiles_per_class.value() * own_cells &&
        step.needed.end.cell_in(tile) > next) {
      cells.results.end = std::min(cells.results.end, next);
      cells.inputs.end = std::min(cells.inputs.end, next + step.taps.first);
    }
    return cells;
  }
};

static_assert(sizeof(Job) <= 4096, "a launch's parameters");

/// What the cost model knows of a GPU.
struct Machine {
  int multiprocessors = 0;
  float memory_bytes_per_cycle = 12.5F;  ///< For each multiprocessor. This is an H100's.
};

/// One step's weights, before packing.
struct Packing {
  const Layer* layer;
  const LayerWeights* weights;
  WeightLayout layout;
  std::byte* packed;
};

}  // namespace atrous::chain
