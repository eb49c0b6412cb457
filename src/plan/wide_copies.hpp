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

/// How many rows lie before `bound`, from the one that reads `position` on.
constexpr int rows_before(const Transfer& x, int position, int bound) {
  return x.phases.divide(std::max(bound - position, 0) + x.phases.value() - 1).quotient;
}

/// Visits `whole`, cut at x's ends and between the positions that a pad repeats.
template <class Visit>
constexpr void cut_into_runs(const Product& product, Run whole, const Visit& visit) {
  const Transfer& x = product.x;
  const int first = std::min(rows_before(x, whole.position, x.first), whole.count);
  const int end = std::clamp(rows_before(x, whole.position, x.end), first, whole.count);
  for (int row = 0; row < whole.count;) {
    const int stop = row < first ? first : row < end ? end : whole.count;
    Run run{whole.row + row, stop - row, whole.sample, whole.position + row * x.phases.value()};
    if (!x.has(run.position) && product.padding != pass::Padding::zeros) {
      run.position = product.padded(run.position);
      if (x.has(run.position)) run.count = 1;
    }
    visit(run);
    row += run.count;
  }
}

/// The rows that a stage reads. They start at a sample's row `first`, and may go on into others.
struct Window {
  int sample;
  int first;
  int rows;
  int position;  ///< That a sample's row 0 reads.
};

constexpr Window window_of(const Job& job, Tile tile, Stage stage) {
  const Product& product = job.product;
  const int tap = stage.tap * product.weights.taps.phases + stage.phase;
  const auto [sample, first] = job.pitch.divide(tile.first_row);
  return {sample, first, job.tile_rows + (product.taps_of(stage) - 1) * product.row_dilation,
          product.first_read + tap * product.dilation};
}

/// The run of this number, which is empty if there is none. `runs` gets how many there are.
constexpr Run walk_to_run(const Job& job, Window window, int number, int& runs) {
  Run found;
  runs = 0;
  auto [sample, first, rows, position] = window;
  for (int row = 0; row < rows && sample < job.batch; ++sample, first = 0) {
    const int count = job.spans_samples ? std::min(rows - row, job.pitch.value() - first) : rows;
    const Run whole{row, count, sample, position + first * job.product.x.phases.value()};
    cut_into_runs(job.product, whole, [&](Run run) {
      if (runs++ == number) found = run;
    });
    row += count;
  }
  return found;
}

/// The same where zeros and samples alternate. Walking over many would outlast multiplying them.
constexpr Run jump_to_run(const Job& job, Window window, int number, int& runs) {
  const Transfer& x = job.product.x;
  const int pitch = job.pitch.value();
  const int samples = std::min(job.pitch.divide(window.first + window.rows - 1).quotient + 1,
                               job.batch - window.sample);
  runs = 2 * samples + 1;
  const int first = std::min(rows_before(x, window.position, x.first), pitch);
  const int end = std::clamp(rows_before(x, window.position, x.end), first, pitch);
  const int start = number / 2 * pitch - window.first;
  const bool is_zeros = number % 2 == 0;
  const int from = std::max(start + (is_zeros ? end - pitch : first), 0);
  const int to =
      std::min({start + (is_zeros ? first : end), window.rows, samples * pitch - window.first});
  if (to <= from) return {};
  return {from, to - from, window.sample + number / 2,
          is_zeros ? x.first - 1 : window.position + (from - start) * x.phases.value()};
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
  const Window window = window_of(job, tile, stage);
  const bool alternates = job.spans_samples && product.padding == pass::Padding::zeros;
  int runs = 0;
  const Run own = alternates ? jump_to_run(job, window, run_index, runs)
                             : walk_to_run(job, window, run_index, runs);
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
  const unsigned scatter = tile.first_row / block_rows * 7 + tile.column_tile * 17 + number;
  Copy copy{product.zeros + std::size_t{scatter % zero_starts} * zero_spacing,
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
