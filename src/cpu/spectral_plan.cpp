#include "cpu/spectral_plan.hpp"

#include "cpu/direct_form.hpp"

// Costs are in cycles of a core that does two multiply-adds of vectors in each.
namespace atrous::cpu {
namespace {

constexpr double product_cycles = 0.55;
constexpr double paired_cycles = 0.3;       // A product of bfloat16s.
constexpr double lone_group_cycles = 0.65;  // A product that needs a load of its own.
constexpr double segment_cycles = 60;       // To start a transform.
constexpr double row_cycles = 30;           // To start on a channel of a tile.
// For each vector of values:
constexpr double copy_cycles = 4;  // From a tensor or to one.
constexpr double transpose_cycles = 4;
constexpr double transform_cycles = 5;
constexpr double filter_cycles = 12;  // Transformed, and written to the workspace.
constexpr double spill_cycles = 2.5;  // Brought from beyond L2.

constexpr int64_t cached_floats = 160 << 10;
constexpr int64_t max_task_floats = 2 << 20;
constexpr int64_t max_round_floats = 4 << 20;  // A round's filters stay in L3.
constexpr int64_t max_block_channels = 512;
/// Of the weight gradient: input and output channels.
constexpr std::array<std::array<int64_t, 2>, 4> gradient_blocks{
    {{64, 64}, {32, 64}, {32, 32}, {16, 32}}};

/// With an odd task left over, and threads that do not end together.
double with_idle_time(int64_t tasks, double cycles) {
  return cycles * static_cast<double>(round_up(tasks, 2) + 1) / static_cast<double>(tasks);
}

double direct_cycles(const ConvJob& job) {
  const ConvShape& shape = job.shape;
  // The smallest register tile waits for its own sums.
  const int64_t rows = shape.out_channels <= 2 ? 3 : round_up(shape.out_channels, 4);
  const auto products = static_cast<double>(shape.in_channels * job.input.kernel_size * rows);
  const auto copies = static_cast<double>(
      shape.in_channels * ceil_div(shape.out_channels, DirectForm::max_block_channels) +
      shape.out_channels);
  const double vectors =
      static_cast<double>(shape.batch * shape.out_length) / static_cast<double>(job.micro.lanes);
  const double each = DirectForm::multiplies_pairs(job) ? paired_cycles : product_cycles;
  return vectors * (products * each + copies * copy_cycles);
}

/// All plans with one length of segment.
class Candidates {
 public:
  Candidates(const ConvJob& job, int64_t length)
      : shape_(job.shape),
        lanes_(job.micro.lanes),
        dilation_(job.input.dilation),
        span_(job.input.span()),
        length_(length),
        hop_(hop_of(job.input, length)),
        row_hops_(ceil_div(shape_.out_length, hop_)),
        in_groups_(ceil_div(shape_.in_channels, lanes_)),
        out_groups_(ceil_div(shape_.out_channels, lanes_)),
        segments_(static_cast<double>(shape_.batch * row_hops_ * dilation_)),
        filter_vectors_(static_cast<double>(length * shape_.in_channels * out_groups_)) {
    const bool is_lone = std::min(out_groups_, job.micro.spectral_tile_groups) == 1;
    products_ = 1.5 * segments_ * filter_vectors_ * (is_lone ? lone_group_cycles : product_cycles);
  }

  [[nodiscard]] double least_cycles() const { return products_ + filter_vectors_ * filter_cycles; }

  [[nodiscard]] SpectralPlan plan(int64_t segments, int64_t block) const {
    const int64_t hops = std::max<int64_t>(segments / dilation_, 1);
    const int64_t round_blocks = max_round_floats / (length_ * shape_.in_channels * block);
    return {.length = length_,
            .tile_size = Partition(row_hops_, hops).part_size() * hop_,
            .task_tiles = std::clamp<int64_t>(hops / row_hops_, 1, shape_.batch),
            .block_channels = block,
            .round_channels = round_blocks * block};
  }

  /// Empty if the plan needs too much memory.
  [[nodiscard]] std::optional<double> cycles(const SpectralPlan& plan) const {
    const int64_t tile_hops = plan.tile_size / hop_;
    const int64_t segment_floats =
        length_ * std::max(3 * in_groups_ * lanes_ / 2, plan.block_channels);
    const int64_t task_floats = plan.task_tiles * tile_hops * dilation_ * segment_floats;
    if (plan.round_channels == 0 || task_floats > max_task_floats) return {};
    const int64_t tiles = shape_.batch * ceil_div(row_hops_, tile_hops);
    const int64_t runs = ceil_div(tiles, plan.task_tiles);
    const int64_t blocks = ceil_div(shape_.out_channels, plan.block_channels);

    const auto inputs = static_cast<double>(in_groups_ * blocks);
    const auto outputs = static_cast<double>(out_groups_);
    const auto positions = static_cast<double>(shape_.batch * shape_.out_length);
    const double moved =
        (inputs + outputs) * positions + inputs * static_cast<double>(tiles * span_);
    const double transformed = (inputs + outputs) * segments_ * static_cast<double>(length_);
    double cycles =
        products_ + moved * (copy_cycles + transpose_cycles) + transformed * transform_cycles;
    cycles += (inputs + outputs) *
              (segments_ * segment_cycles + static_cast<double>(tiles * lanes_) * row_cycles);
    if (task_floats + length_ * shape_.in_channels * plan.block_channels > cached_floats) {
      cycles += static_cast<double>(runs) * filter_vectors_ * spill_cycles;
    }
    if (task_floats > cached_floats) cycles += transformed * spill_cycles;
    const int64_t round_tasks = runs * std::min(blocks, plan.round_channels / plan.block_channels);
    return filter_vectors_ * filter_cycles + with_idle_time(round_tasks, cycles);
  }

 private:
  const ConvShape& shape_;
  int64_t lanes_;
  int64_t dilation_;
  int64_t span_;
  int64_t length_;
  int64_t hop_;
  int64_t row_hops_;
  int64_t in_groups_;
  int64_t out_groups_;
  double segments_;
  double filter_vectors_;
  double products_;
};

struct GradientCandidate {
  SpectralGradientPlan plan;
  double cycles;
};

GradientCandidate gradient_candidate(const ConvJob& job, int64_t length, int64_t block_channels,
                                     int64_t block_outputs) {
  constexpr int64_t wanted_tasks = 16;
  constexpr int64_t tile_segments = 16;
  const ConvShape& shape = job.shape;
  const int64_t dilation = job.input.dilation;
  const int64_t hop = hop_of(job.input, length);
  const int64_t row_hops = ceil_div(shape.out_length, hop);
  const Partition tiles(row_hops, tile_segments / dilation);
  const int64_t channel_blocks = ceil_div(shape.in_channels, block_channels);
  const int64_t output_blocks = ceil_div(shape.out_channels, block_outputs);
  const int64_t tile_count = shape.batch * tiles.count();
  const Partition shares(
      tile_count, ceil_div(tile_count, ceil_div(wanted_tasks, channel_blocks * output_blocks)));

  const int64_t out_groups = ceil_div(shape.out_channels, job.micro.lanes);
  const auto groups = static_cast<double>(
      ceil_div(shape.in_channels, job.micro.lanes) * output_blocks + out_groups * channel_blocks);
  const auto sums = static_cast<double>(length * shape.in_channels * out_groups);
  const auto segments = static_cast<double>(shape.batch * row_hops * dilation);
  const double each_value = copy_cycles + transpose_cycles + transform_cycles + spill_cycles;
  const double cycles =
      segments * (1.5 * sums * lone_group_cycles +
                  groups * (static_cast<double>(length) * each_value + segment_cycles)) +
      sums * (static_cast<double>(tile_count) * spill_cycles +
              static_cast<double>(shares.count()) * filter_cycles);
  return {{length, tiles.part_size() * hop, shares.part_size(), block_channels, block_outputs},
          with_idle_time(shares.count() * channel_blocks * output_blocks, cycles)};
}

/// A shorter segment is nearly all overlap, and a longer one has little overlap left to save.
bool is_worth_pricing(int64_t length, int64_t taps) {
  return length >= taps + 4 && length <= 12 * taps;
}

/// An output that reads only padding must be exactly its bias.
bool every_output_reads_input(const ConvJob& job) {
  const ConvInput& input = job.input;
  return input.length >= input.dilation && input.pad_left <= input.span() &&
         job.shape.out_length <= input.pad_left + input.length;
}

}  // namespace

std::optional<SpectralPlan> plan_spectral_form(const ConvJob& job) {
  const int64_t taps = job.input.kernel_size;
  if (taps < 3 || job.shape.batch == 0 || !every_output_reads_input(job)) return {};
  const int64_t panel = job.micro.spectral_tile_groups * job.micro.lanes;
  std::optional<SpectralPlan> best;
  double least = direct_cycles(job);
  for (int64_t length = min_fourier_length; length <= max_fourier_length; length *= 2) {
    if (!is_worth_pricing(length, taps)) continue;
    const Candidates candidates(job, length);
    for (int64_t limit = max_block_channels; limit >= panel && candidates.least_cycles() < least;) {
      const int64_t block = round_up(Partition(job.shape.out_channels, limit).part_size(), panel);
      for (const int64_t segments : {max_task_tiles, max_task_tiles / 2, max_task_tiles / 4}) {
        const SpectralPlan plan = candidates.plan(segments, block);
        if (const auto cycles = candidates.cycles(plan); cycles && *cycles < least) {
          least = *cycles;
          best = plan;
        }
      }
      limit = block / 2;
    }
  }
  return best;
}

std::optional<SpectralGradientPlan> plan_spectral_gradient(const ConvJob& job) {
  const ConvShape& shape = job.shape;
  const ConvInput& input = job.input;
  // A tap that reads only padding must get exactly zero.
  const bool all_taps_are_live = input.live_taps({0, shape.out_length}).size == input.kernel_size;
  if (shape.batch == 0 || shape.has_phases() || !all_taps_are_live) return {};
  const bool has_pairs = input.type == DataType::bf16 && job.micro.bf16 != nullptr;
  double least =
      static_cast<double>(shape.batch * shape.out_length) *
      static_cast<double>(job.weight_stride() * ceil_div(shape.out_channels, job.micro.lanes)) *
      (has_pairs ? paired_cycles : product_cycles);
  std::optional<SpectralGradientPlan> best;
  for (int64_t length = min_fourier_length; length <= max_fourier_length; length *= 2) {
    if (!is_worth_pricing(length, input.kernel_size)) continue;
    for (const auto [channels, outputs] : gradient_blocks) {
      const int64_t sums =
          length * channels * std::min(outputs, round_up(shape.out_channels, max_lanes));
      const int64_t spectra = length * input.dilation * 2 * (channels + outputs);
      if (2 * sums > cached_floats || spectra > max_task_floats) continue;
      const auto [plan, cycles] = gradient_candidate(job, length, channels, outputs);
      if (cycles >= least) continue;
      least = cycles;
      best = plan;
    }
  }
  return best;
}

}  // namespace atrous::cpu
