#include "support/chain_emulator.hpp"

#include <cmath>
#include <cstring>
#include <set>

#include "cpu/elements.hpp"
#include "pass_activations.hpp"

namespace atrous::test {
namespace {

using chain::Cells;
using WrittenGates = std::set<std::pair<const void*, int>>;

float activate(Activation activation, float value) {
  return with_activation(activation, [&](auto function) { return function.value(value); });
}

/// A tile's channels by its cells.
class Values {
 public:
  explicit Values(int fold)
      : cells_(chain::columns * fold), values_(std::size_t{chain::rows} * chain::columns, NAN) {}

  float& at(int channel, int cell) { return values_.at(channel * cells_ + cell); }
  float or_nan(int channel, int cell) {
    return Cells{0, cells_}.holds(cell) ? at(channel, cell) : NAN;
  }

 private:
  int cells_;
  std::vector<float> values_;
};

class TileEmulator {
 public:
  TileEmulator(const chain::Job& job, int index, WrittenGates& written)
      : job_(job), written_(written), tile_(job.tile(index)), values_(load(0)), kept_(values_) {}

  void run(int index, const chain::Packing& packing) {
    const chain::Step& step = job_.steps[index];
    const chain::StepDetails& details = job_.details[index];
    const chain::StepCells recorded = job_.recorded(details, tile_);
    if (step.moves.recalls) values_ = kept_;
    if (step.moves.keeps) kept_ = values_;
    if (step.load != chain::no_transfer) kept_ = load(step.load);
    const auto cells = chain::StepCells::of(details, tile_, job_.fold);
    if (std::max(cells.input_groups, cells.result_groups) > chain::groups) {
      throw Error("a step is wider than the tile");
    }
    const auto gates = job_.has_pointwise ? chain::StepGates{} : job_.gates[index];
    const auto own = job_.has_pointwise ? job_.pointwise.of_steps[index] : chain::StepPointwise{};
    if (step.leaves_sums && own.mid != own.end)
      throw Error("a step skips its pointwise operations");
    Values operand = stage(step, own, packing, cells, {gates.pre, recorded.inputs});
    values_ = Values(job_.fold);
    for (int row = 0; row < details.out_channels; ++row) {
      for (int cell = cells.results.first; cell < cells.results.end; ++cell) {
        const float sum = multiply(step, details, cells, operand, row, cell);
        const float residual = step.moves.adds_kept ? kept_.at(row, cell) : 0;
        const float biased = sum + cpu::read_or(packing.weights->bias, row, 0);
        float value = activate(step.mid, gate({gates.mid, recorded.results}, row, cell, biased));
        value = activate(step.post, pointwise(own.mid, own.post, row, cell, value) + residual);
        values_.at(row, cell) = pointwise(own.post, own.end, row, cell, value);
      }
    }
    if (step.store == chain::no_transfer) return;
    for_each_element(step.store, [&](MutableArray array, int64_t index, int channel, int cell) {
      cpu::write(array, index, values_.at(channel, cell));
    });
  }

 private:
  struct TileGates {
    const chain::Gates& gates;
    Cells recorded;
  };

  /// Records or replays a value's gate.
  float gate(TileGates own, int channel, int cell, float value) {
    const auto& [gates, recorded] = own;
    const bool records = job_.gating == chain::Gating::records;
    if (!gates.exist() || (records && !recorded.holds(cell))) return value;
    if (!gates.stored.cells_in(tile_).holds(cell)) {
      if (records) throw Error("a gate lies outside its tensor");
      return NAN;
    }
    std::uint16_t& word = job_.gate_words[gates.word_of(tile_, job_.stride.value(), channel, cell)];
    const int bit = 1 << channel % chain::gate_channels;
    if (!records) return (word & bit) != 0 ? value : value * gates.slope;
    if (!written_.emplace(&word, bit).second) throw Error("two tiles record one gate");
    word = static_cast<std::uint16_t>(value > 0 ? word | bit : word & ~bit);
    return value;
  }

  [[nodiscard]] float pointwise(int first, int end, int channel, int cell, float value) const {
    const int stride = job_.stride.value();
    for (int i = first; i < end; ++i) {
      const chain::Pointwise& operation = job_.pointwise.list[i];
      const int index = operation.shares_weights ? 0 : channel;
      if (operation.kind == chain::Pointwise::Kind::activate) {
        value = static_cast<float>(pass::exact_value(operation.activation, value,
                                                     cpu::read_or(operation.weight(), index, 1),
                                                     cpu::read_or(operation.beta(), index, 0)));
      } else if (operation.kind == chain::Pointwise::Kind::scale) {
        value = value * operation.factor + operation.offset;
      } else {
        value *= cpu::read(operation.mask_in(tile_, stride), int64_t{cell} * stride);
      }
    }
    return value;
  }

  template <class Visit>
  void for_each_element(int number, const Visit& visit) const {
    const chain::Transfer& transfer = job_.transfers[number];
    const MutableArray array{transfer.signal.data,
                             transfer.is_interleaved ? DataType::f32 : job_.type};
    const Cells cells = transfer.cells_in(tile_);
    const int stride = job_.stride.value();
    for (int channel = 0; channel < transfer.channels; ++channel) {
      for (int cell = cells.first; cell < cells.end; ++cell) {
        const int64_t position = transfer.first_position(tile_, stride) + int64_t{cell} * stride;
        const int64_t index = transfer.is_interleaved
                                  ? position * chain::interleaved_width(transfer.channels) + channel
                                  : channel * transfer.signal.channel_stride + position;
        visit(array, tile_.sample * transfer.signal.batch_stride + index, channel, cell);
      }
    }
  }

  [[nodiscard]] Values load(int number) const {
    Values loaded(job_.fold);
    for_each_element(number, [&](MutableArray array, int64_t index, int channel, int cell) {
      loaded.at(channel, cell) = cpu::read(array, index);
    });
    return loaded;
  }

  Values stage(const chain::Step& step, chain::StepPointwise own, const chain::Packing& packing,
               const chain::StepCells& cells, TileGates gates) {
    const LayerWeights& weights = *packing.weights;
    Values operand(job_.fold);
    const Activation pre = Activation::leaky_relu(step.pre.slope);
    for (int c = 0; c < packing.layer->in_channels; ++c) {
      for (int cell = 0; cell < cells.input_groups * chain::group_columns * job_.fold; ++cell) {
        double value = values_.at(c, cell);
        if (packing.layer->norm != Norm::none) {
          value -= cpu::read(weights.running_mean, c);
          value /= std::sqrt(cpu::read(weights.running_var, c) + packing.layer->eps);
          value = value * cpu::read_or(weights.gamma, c, 1) + cpu::read_or(weights.beta, c, 0);
        }
        operand.at(c, cell) = 0;
        if (!cells.inputs.holds(cell)) continue;
        const float stepped = pointwise(own.pre, own.mid, c, cell, static_cast<float>(value));
        operand.at(c, cell) = activate(pre, gate(gates, c, cell, stepped));
      }
    }
    return operand;
  }

  float multiply(const chain::Step& step, const chain::StepDetails& details,
                 const chain::StepCells& cells, Values& operand, int row, int result) const {
    const chain::WeightLayout& layout = details.layout;
    if (layout.levels * details.out_channels > chain::rows / job_.fold) return NAN;
    float sum = 0;
    for (int level = 0; level < layout.levels; ++level) {
      const int cell = result + layout.first_tap_of(level) * layout.spacing;
      if (cell >= cells.result_groups * chain::group_columns * job_.fold) return NAN;
      const int parity = cell % job_.fold;
      int source = cell - parity + step.shift;
      for (int turn = 0; turn < step.turns; source += step.advances[turn++ % 2]) {
        const int tap = layout.tap_of(turn + job_.fold - 1 - parity, level);
        for (int c = 0; c < details.in_channels; ++c) {
          const int index = (row * details.in_channels + c) * layout.kernel_size + tap;
          sum += operand.or_nan(c, source) * (tap < 0 ? 0 : cpu::read(details.weight, index));
        }
      }
    }
    return sum;
  }

  const chain::Job& job_;
  WrittenGates& written_;
  chain::Tile tile_;
  Values values_;
  Values kept_;
};

/// Each turn finds its blocks where it looks in its slot.
void check_fills(const chain::Job& job) {
  const chain::Fill* next = job.fills;
  for (int i = 0; i < job.step_count; ++i) {
    const chain::Step& step = job.steps[i];
    const chain::WeightLayout& layout = job.details[i].layout;
    for (int turn = 0; turn < step.turns; ++turn) {
      if (turn % step.turns_per_fill == 0) ++next;
      const int bytes = next[-1].size * chain::Fill::unit;
      const int in_slot = turn % step.turns_per_fill * layout.block_bytes();
      const int wanted = step.packed + chain::channel_table_bytes + turn * layout.block_bytes();
      if (next[-1].start * chain::Fill::unit + in_slot != wanted ||
          in_slot + layout.bytes_of(1) > bytes || bytes > job.slot_bytes) {
        throw Error("a fill does not hold its turns");
      }
    }
  }
  if (next != job.fills + job.fill_count) throw Error("the fills are miscounted");
}

}  // namespace

void ChainEmulator::pack(std::span<const chain::Packing> packings,
                         const Context& /*context*/) const {
  for (const chain::Packing& packing : packings) {
    std::memset(packing.packed, 0xff, chain::packed_bytes(packing.layout));
    packings_.insert_or_assign(packing.packed, packing);
  }
}

void ChainEmulator::run(const chain::Job& job, const Context& /*context*/) const {
  jobs_.push_back(job);
  check_fills(job);
  WrittenGates written;
  for (int index = 0; index < job.tiles; ++index) {
    TileEmulator tile(job, index, written);
    for (int i = 0; i < job.step_count; ++i)
      tile.run(i, packings_.at(job.packed + job.steps[i].packed));
  }
}

}  // namespace atrous::test
