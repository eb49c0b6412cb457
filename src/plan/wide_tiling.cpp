#include "plan/wide_tiling.hpp"

#include <cmath>
#include <limits>

#include "plan/costs.hpp"

namespace atrous::wide {
namespace {

using plan::real;

/// Each sample in a tile takes copies of its own.
constexpr int least_pitch = 32;

// In cycles of a multiprocessor.
constexpr float cache_bytes_per_cycle = 45;
constexpr float stage_cycles = 350;
constexpr float handover_cycles = 250;
constexpr float handover_per_value = 0.03F;
constexpr float finishing_cycles = 600;
constexpr float finishing_per_value = 0.18F;

bool has_terms_of_a_sample(const Job& job) {
  return std::any_of(
      job.terms.begin(), job.terms.begin() + job.term_count,
      [](const pass::Step& step) { return step.statistics == pass::Statistics::group; });
}

void set_grid(Job& job, int rows, int columns, int span) {
  const int apart = round_up(job.sample_rows, rows);
  const int together = std::max(job.sample_rows + span, job.multiplies ? least_pitch : 1);
  job.spans_samples = job.batch > 1 && !has_terms_of_a_sample(job) && together < apart - apart / 16;
  job.pitch = Divisor(job.spans_samples ? together : apart);
  job.tile_rows = rows;
  job.tile_columns = job.product.weights.columns = columns;
  job.column_tiles = Divisor(job.product.weights.column_tiles());
  const int all_rows = (job.batch - 1) * job.pitch.value() + job.sample_rows;
  job.tiles = ceil_div(all_rows, rows) * job.column_tiles.value();
}

void set_stages(Product& product, int rows) {
  const auto set_taps = [&](int taps) {
    product.stage_taps = taps;
    product.plane_bytes = round_up(rows + (taps - 1) * product.row_dilation, 8) * chunk_bytes;
  };
  // Taps that are further apart than a tile's rows share nothing.
  const int shared_halo = std::min(product.row_dilation, rows);
  const int tap_bytes = product.weights.tap_bytes();
  const int spare = slot_bytes - tap_bytes - 2 * (rows + 8) * chunk_bytes;
  const int fitting =
      shared_halo == rows ? 1 : 1 + spare / (tap_bytes + 2 * shared_halo * chunk_bytes);
  const int most = product.weights.taps.most;
  set_taps(ceil_div(most, ceil_div(most, fitting)));
  const int pairs = product.weights.pairs;
  product.stage_pairs = ceil_div(pairs, ceil_div(pairs, slot_bytes / product.pair_bytes()));
  product.stage_planes = Divisor(2 * product.stage_pairs);
}

float estimate_cycles(const Job& job, int multiprocessors) {
  const Product& product = job.product;
  const WeightLayout& weights = product.weights;
  const float steps = real(weights.pairs) * real(weights.taps.count);
  const float groups =
      real(weights.taps.phases) * real(ceil_div(weights.taps.most, product.stage_taps));
  // An instruction takes as long as its arithmetic, or as reading its operands.
  const float instruction = std::max(real(job.tile_columns) / 2, 20 + real(job.tile_columns) / 4);
  const float matrix = steps * real(job.tile_rows / block_rows) * instruction;
  const float bytes = steps * real(weights.tap_bytes()) +
                      real(weights.pairs) * groups * 2 * real(product.plane_bytes);
  const float stages = groups * real(ceil_div(weights.pairs, product.stage_pairs));
  const float values = real(job.tile_rows) * real(job.tile_columns);
  const float summing = std::max({matrix + handover_cycles + handover_per_value * values,
                                  bytes / cache_bytes_per_cycle, stages * stage_cycles});
  const float finishing =
      finishing_cycles + finishing_per_value * std::max(values, 64.F * item_positions);
  const auto rounds = real(ceil_div(job.tiles, multiprocessors));
  return summing + (rounds - 1) * std::max(summing, finishing) + finishing;
}

void set_tiles(Job& job, int shape) {
  Product& product = job.product;
  const auto [blocks, columns] = shapes.at(shape);
  product.shape = shape;
  set_grid(job, blocks * block_rows, columns,
           (product.weights.taps.most - 1) * product.row_dilation);
  set_stages(product, job.tile_rows);
}

}  // namespace

void choose_tiles(Job& job, int multiprocessors) {
  if (!job.multiplies) {
    set_grid(job, map_warps * item_positions, map_warps * unit, 0);
    if (job.tiles < 8 * multiprocessors) set_grid(job, item_positions, map_warps * unit, 0);
    return;
  }
  int best = 0;
  float least = std::numeric_limits<float>::infinity();
  for (int shape = 0; shape < std::ssize(shapes); ++shape) {
    set_tiles(job, shape);
    if (const float cycles = estimate_cycles(job, multiprocessors); cycles < least) {
      least = cycles;
      best = shape;
    }
  }
  set_tiles(job, best);
}

}  // namespace atrous::wide
