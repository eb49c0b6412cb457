#include "graph/cost_model.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "graph/chain.hpp"
#include "plan/costs.hpp"

namespace atrous::graph {
namespace {

// The constants were fitted to timings of whole networks of 8 to 64 channels. See `overlapped`
// for what a friction is.

constexpr float layer_launch = 7800;
constexpr float layer_launch_hidden = 0.85F;  // At most, behind the layer's own work.
constexpr float layer_packing_per_weight = 0.08F;
constexpr float layer_packing = 12800;  // At most.
constexpr float shortest_layer_tile = 200;
constexpr float layer_friction = 0.56F;
constexpr float exact_layer_factor = 6;
constexpr float products_per_cycle = 2048;  // In 16 bits.
constexpr float narrow_layer_position = 5;  // With 32 output channels or fewer.

constexpr float wide_friction = 0.6F;

constexpr float chain_margin = 1.05F;  // Chains must never be slower than single layers.
constexpr float chain_launch = 1700;
constexpr float tail_share = 0.23F;     // Of a tile, that the next launch does not overlap.
constexpr float matrix_share = 0.98F;   // Of the time at most.
constexpr float pair_friction = 0.87F;  // Between the two blocks of a multiprocessor.
constexpr float least_instruction = 39;
constexpr float step_latency = 1460;
constexpr float step_per_column = 3.9F;
constexpr float gates_per_column = 4;
constexpr float pointwise_per_column = 12;  // Bound by issuing, so two blocks do not overlap.
constexpr float head_latency = 3900;
constexpr float transfer_latency = 2300;
constexpr float transfer_per_column = 2.8F;
constexpr float planar_byte = 0.057F;
constexpr float scattered_sector = 1.2F;  // Twice that to write.
constexpr float sector_bytes = 32;

using plan::overlapped;
using plan::real;

}  // namespace

CostModel::CostModel(const Program& program, const Ranges& ranges, const NetworkShape& shape,
                     chain::Machine machine)
    : program_(program),
      ranges_(ranges),
      batch_(real(shape.batch)),
      element_bytes_(real(size_of(shape.type))),
      multiprocessors_(real(machine.multiprocessors)),
      memory_rate_(machine.memory_bytes_per_cycle) {}

/// A multiprocessor's share of a tensor's needed elements.
float CostModel::share_of(int tensor) const {
  return batch_ * real(program_.channels[tensor]) * real(ranges_.needed(tensor).size()) /
         multiprocessors_;
}

/// The operations of a wide launch move only what other launches make or read.
float CostModel::of_pass(const Operation& operation) const {
  const Operation* const all = program_.operations.data();
  const Operation* first = &operation;
  const Operation* end = first + 1;
  while (first->joins_previous) --first;
  while (end != all + program_.operations.size() && end->joins_previous) ++end;
  float values =
      all + program_.last_readers[operation.result] >= end ? share_of(operation.result) : 0;
  operation.for_each_operand([&](View view) {
    if (std::ranges::count(first, end, view.tensor, &Operation::result) > 0) return;
    values += share_of(view.tensor) * real(view.channels) / real(program_.channels[view.tensor]);
  });
  const float memory = values * element_bytes_ / memory_rate_;
  if (operation.joins_previous) return memory;
  const auto* const wide = operation.ending<Pass::Wide>();
  if (wide == nullptr) return layer_launch + memory;
  const Layer& layer = wide->layer;
  const int64_t phases = layer.form == Layer::Form::transposed ? layer.stride : 1;
  const float products =
      share_of(operation.result) / real(layer.out_channels * phases) *
      real(round_up(layer.out_channels, 32) * layer.in_channels * layer.kernel_size);
  const float rate = products_per_cycle * 2 / element_bytes_;
  return layer_launch + overlapped(memory, products / rate, wide_friction);
}

float CostModel::alone(const Operation& operation) const {
  if (!operation.layer) return of_pass(operation);
  if (program_.gate_count(operation) > 0 || operation.chained.count() > 0) return never;
  const float length = std::max(real(ranges_.needed(operation.result).size()), shortest_layer_tile);
  const float positions = batch_ * length / multiprocessors_;
  const bool loads_addend = operation.addend && operation.addend->tensor != operation.x.tensor;
  const int64_t rows = program_.channels[operation.x.tensor] +
                       (loads_addend ? 2 : 1) * program_.channels[operation.result];
  const float memory = positions * real(rows) * element_bytes_ / memory_rate_;

  const Layer& layer = program_.layer_of(operation);
  const auto weights =
      real(round_up(layer.out_channels, 32) * round_up(layer.in_channels, 16) * layer.kernel_size);
  const bool is_f32 = element_bytes_ == sizeof(float);
  const bool is_tf32 = is_f32 && layer.norm == Norm::none;
  const float rate = products_per_cycle * (is_tf32 ? 0.5F : 1);
  const float folding = layer.out_channels <= 32 ? narrow_layer_position : 0;
  const float work = overlapped(memory, positions * (weights / rate + folding), layer_friction) *
                     (is_f32 && is_exact(program_, operation) ? exact_layer_factor : 1);
  return layer_launch - std::min(layer_launch * layer_launch_hidden, work / 4) +
         std::min(weights * layer_packing_per_weight, layer_packing) + work;
}

ChainCost CostModel::chained(const ChainOption& option) const {
  const Operation* const operations = &program_.operations[option.first];
  const int source = operations[0].x.tensor;
  // The tiles also cover any gap between the stored results.
  int64_t length = ranges_.needed(source).size() - int64_t{option.halo_cells} * option.stride;
  float stored = 0;
  float loaded = share_of(source);
  for (unsigned bits = option.stores; bits != 0; bits &= bits - 1) {
    const int result = operations[std::countr_zero(bits)].result;
    length = std::max(length, ranges_.needed(result).size());
    stored += share_of(result);
  }
  for (unsigned bits = option.loads; bits != 0; bits &= bits - 1) {
    loaded += share_of(operations[std::countr_zero(bits)].result);
  }

  // The fewest tiles, or as many as give each multiprocessor one block, or two.
  const auto cells = real(ceil_div(std::max<int64_t>(length, 1), option.stride));
  const float fewest = std::ceil(cells / real(chain::columns * option.fold - option.halo_cells));
  ChainCost best = of_tiles(option, cells, fewest);
  for (const float blocks : {multiprocessors_, 2 * multiprocessors_}) {
    const float per_class = std::min(cells, std::floor(blocks / (batch_ * real(option.stride))));
    if (per_class <= fewest) continue;
    const ChainCost cost = of_tiles(option, cells, per_class);
    if (cost.cycles < best.cycles) best = cost;
  }
  const float memory = (loaded + stored) * sizeof(float) / memory_rate_;
  best.cycles = chain_margin * std::max(best.cycles, memory);

  const float sectors = std::min(1.F, real(option.stride - 1) * element_bytes_ / sector_bytes);
  const float planar_element = planar_byte * element_bytes_;
  best.planar_input = share_of(source) * (planar_element + sectors * scattered_sector);
  best.planar_output = stored * (planar_element + 2 * sectors * scattered_sector);
  return best;
}

/// With `per_class` tiles for the `cells` of each residue class.
ChainCost CostModel::of_tiles(const ChainOption& option, float cells, float per_class) const {
  const float own_cells = std::ceil(cells / per_class);
  const float columns =
      std::min(real(chain::columns),
               (own_cells + option.extra_cells) / real(option.fold) + chain::group_columns / 2.F);
  const float matrix = real(option.instructions) * std::max(columns / 2, least_instruction);
  const int transfers = 1 + std::popcount(option.loads) + std::popcount(option.stores);
  const float other = real(option.count) * (step_latency + step_per_column * columns) +
                      real(option.heads) * head_latency +
                      real(option.gates) * gates_per_column * columns +
                      real(transfers) * (transfer_latency + transfer_per_column * columns);
  const float pointwise = real(option.pointwise) * pointwise_per_column * columns;
  const float single = matrix + other + pointwise;
  const float pair =
      2 * pointwise +
      std::max(2 * matrix / matrix_share, matrix + other + pair_friction * std::min(matrix, other));

  const float blocks = per_class * batch_ * real(option.stride) / multiprocessors_;
  const ChainTiling tiling{.stride = option.stride,
                           .own_cells = static_cast<int>(own_cells),
                           .is_halved = batch_ > 1 && blocks > 2};
  if (tiling.is_halved) return {tiling, 2 * chain_launch + blocks / 2 * pair + tail_share * single};
  const float pairs = std::floor(std::ceil(blocks) / 2);
  return {tiling, chain_launch + pairs * pair + (std::ceil(blocks) - 2 * pairs) * single};
}

}  // namespace atrous::graph
