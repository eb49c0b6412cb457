// The bulk copies that fill a stage of the wide kernel. Each lane of a warp makes one of them.
#pragma once

#include "plan/wide_job.hpp"

namespace atrous::wide {

/// Rows of a window that come from one place, in every plane.
struct Run {
  int row = 0;
  int count = 0;
  int sample = 0;
  int position = 0;  ///< Of the first. Outside x, all are zeros.
};

/// Visits `window`, cut at x's ends and between the positions that a pad repeats.
template <class Visit>
constexpr void cut_into_runs(const Product& product, Run window, const Visit& visit) {
  const Transfer& x = product.x;
  const int stride = x.phases.value();
  const auto rows_before = [&](int bound) {
    const int distance = std::max(bound - window.position, 0);
    return std::min(x.phases.divide(distance + stride - 1).quotient, window.count);
  };
  const int first = rows_before(x.first);
  const int end = std::max(first, rows_before(x.end));
  for (int row = 0; row < window.count;) {
    const int stop = row < first ? first : row < end ? end : window.count;
    Run run{window.row + row, stop - row, window.sample, window.position + row * stride};
    if (!x.has(run.position) && product.padding != pass::Padding::zeros) {
      run.position = product.padded(run.position);
      if (x.has(run.position)) run.count = 1;
    }
    visit(run);
    row += run.count;
  }
}

template <class Visit>
constexpr void for_each_run(const Job& job, Tile tile, Stage stage, const Visit& visit) {
  const Product& product = job.product;
  const int tap = stage.tap * product.weights.taps.phases + stage.phase;
  const int rows = job.tile_rows + (product.taps_of(stage) - 1) * product.row_dilation;
  auto [sample, first] = job.pitch.divide(tile.first_row);
  for (int row = 0; row < rows && sample < job.batch; ++sample, first = 0) {
    const int count = job.spans_samples ? std::min(rows - row, job.pitch.value() - first) : rows;
    const int position =
        product.first_read + first * product.x.phases.value() + tap * product.dilation;
    cut_into_runs(product, {row, count, sample, position}, visit);
    row += count;
  }
}

struct Copy {
  const std::byte* from = nullptr;
  int offset = 0;  ///< In the slot.
  int bytes = 0;   ///< None if the stage has no copy of this number.
};

/// The numbers go to each pair's weights, and then to each run in each plane. `count` gets how
/// many there are.
constexpr Copy find_copy(const Job& job, Tile tile, Stage stage, int number, int& count) {
  const Product& product = job.product;
  const WeightLayout& weights = product.weights;
  const auto [run_index, plane_index] =
      product.stage_planes.divide(std::max(number - product.stage_pairs, 0));
  Run own;
  int runs = 0;
  for_each_run(job, tile, stage, [&, wanted = run_index](Run run) {
    if (runs++ == wanted) own = run;
  });
  count = product.stage_pairs * (1 + 2 * runs);

  const bool is_of_weights = number < product.stage_pairs;
  const int pair = is_of_weights ? number : plane_index / 2;
  if (pair >= product.pairs_of(stage)) return {};
  const int start = pair * product.pair_bytes();
  if (is_of_weights) {
    const int tap = weights.taps.before(stage.phase) + stage.tap;
    return {product.packed + weights.offset_of(tile.column_tile, stage.pair + pair, tap), start,
            product.taps_of(stage) * weights.tap_bytes()};
  }
  Copy copy{product.zeros,
            start + product.weight_bytes() + plane_index % 2 * product.plane_bytes +
                own.row * chunk_bytes,
            own.count * chunk_bytes};
  const int plane = 2 * stage.pair + plane_index;
  if (plane < product.planes && product.x.has(own.position)) {
    copy.from = static_cast<const std::byte*>(product.x.data) +
                product.x.chunk_at(own.sample, plane, own.position) * chunk_bytes;
  }
  return copy;
}

}  // namespace atrous::wide
