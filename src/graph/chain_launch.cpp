#include "graph/chain_launch.hpp"

#include <memory>

#include "graph/chain.hpp"
#include "graph/refuse.hpp"

namespace atrous::graph {
namespace {

/// From a chain's coordinates to a tile's cells.
class Frame {
 public:
  Frame(const Chain& chain, ChainTiling tiling, int64_t first_stored)
      : tiling_(tiling),
        cells_before_(static_cast<int>(chain.cells_before(tiling.stride))),
        first_cell_(first_stored - int64_t{cells_before_} * tiling.stride) {}

  [[nodiscard]] int cells(int64_t distance) const {
    return static_cast<int>(distance / tiling_.stride);
  }
  [[nodiscard]] chain::Cells window(Reach reach) const {
    return {cells_before_ + cells(reach.left),
            cells_before_ + tiling_.own_cells + cells(reach.right)};
  }
  [[nodiscard]] int64_t first_position(int64_t origin) const { return first_cell_ + origin; }
  [[nodiscard]] chain::Bounds bounds(Range positions, int64_t origin) const {
    return {chain::Bound::at(positions.first - first_position(origin), tiling_.stride),
            chain::Bound::at(positions.end - first_position(origin), tiling_.stride)};
  }

 private:
  ChainTiling tiling_;
  int cells_before_;
  int64_t first_cell_;
};

Range stored_range(const Program& program, const Ranges& ranges, const Chain& chain) {
  Range stored;
  for (std::size_t i = 0; i < chain.links.size(); ++i) {
    const Link& link = chain.links[i];
    const Range needed = ranges.needed(program.operations[chain.first + i].result);
    if (link.is_stored) stored = hull(stored, needed.moved(-link.origin));
  }
  return stored;
}

bool fades(const Step& step) {
  using enum Activation::Kind;
  const Activation::Kind kind = step.settings.activation.kind;
  return kind == gelu || kind == gelu_tanh || kind == silu || kind == sigmoid;
}

chain::Pointwise pointwise_of(const pass::Step& step) {
  using enum chain::Pointwise::Kind;
  return {.kind = step.kind == pass::Step::Kind::activate ? activate
                  : step.kind == pass::Step::Kind::scale  ? scale
                                                          : mask,
          .shares_weights = step.shares_weights,
          .activation = step.activation,
          .factor = step.factor,
          .offset = step.offset};
}

void list_pointwise(ChainLaunch& launch, std::span<const Operation> operations, const Chain& chain,
                    const Frame& frame) {
  chain::PointwiseList pointwise;
  const auto add = [&](const std::vector<Step>& steps, int64_t first_position) {
    const auto start = static_cast<std::uint8_t>(launch.pointwise.size());
    for (const Step& step : steps) {
      pointwise.list[launch.pointwise.size()] = pointwise_of(step.settings);
      launch.pointwise.push_back({&step, first_position});
    }
    return start;
  };
  for (std::size_t i = 0; i < operations.size(); ++i) {
    const auto& [pre, mid, post] = operations[i].chained;
    const Link& link = chain.links[i];
    pointwise.of_steps[i] = {
        .pre = add(pre, frame.first_position(link.operand_origin) - operations[i].x.left),
        .mid = add(mid, frame.first_position(link.origin)),
        .post = add(post, frame.first_position(link.origin)),
        .end = static_cast<std::uint8_t>(launch.pointwise.size()),
        .fades = std::ranges::any_of(pre, fades)};
  }
  launch.job.has_pointwise = !launch.pointwise.empty();
  if (launch.job.has_pointwise) std::construct_at(&launch.job.pointwise, pointwise);
}

void leave_sums(chain::Job& job) {
  for (int i = 0; i + 1 < job.step_count; ++i) {
    chain::Step& step = job.steps[i];
    if (job.has_pointwise && job.pointwise.of_steps[i].mid != job.pointwise.of_steps[i].end)
      continue;
    step.leaves_sums = step.mid.is_identity() && step.post.is_identity() && !step.moves.adds_kept &&
                       step.store == chain::no_transfer && !job.steps[i + 1].moves.keeps;
  }
}

void list_fills(chain::Job& job) {
  const bool fits_two =
      std::all_of(job.details, job.details + job.step_count,
                  [](const chain::StepDetails& step) { return step.layout.fills(2) == 1; });
  job.slots = fits_two ? 2 : chain::max_slots;
  job.slot_bytes = chain::ring_bytes / job.slots;
  for (int i = 0; i < job.step_count; ++i) {
    chain::Step& step = job.steps[i];
    const chain::WeightLayout& layout = job.details[i].layout;
    step.turns_per_fill = layout.turns_per_fill(job.slots);
    for (int turn = 0; turn < step.turns; turn += step.turns_per_fill) {
      const int start = step.packed + chain::channel_table_bytes + turn * layout.block_bytes();
      const int bytes = layout.bytes_of(std::min(step.turns_per_fill, step.turns - turn));
      job.fills[job.fill_count++] = {static_cast<std::uint16_t>(start / chain::Fill::unit),
                                     static_cast<std::uint16_t>(bytes / chain::Fill::unit)};
    }
  }
}

}  // namespace

ChainLaunch::ChainLaunch(const Program& program, const Ranges& ranges, const NetworkShape& shape,
                         const Segment& segment, ChainTiling tiling)
    : is_halved(tiling.is_halved) {
  const std::optional<Chain> chain = make_chain(program, segment.first, segment.count);
  if (!chain) refuse("operations ", segment.first, " and on do not form a chain");
  const Range stored = stored_range(program, ranges, *chain);
  const int64_t tiles_per_class = ceil_div(stored.size(), tiling.stride * tiling.own_cells);
  job.type = shape.type;
  job.fold = chain->fold;
  job.tiles = static_cast<int>(shape.batch * tiles_per_class * tiling.stride);
  job.stride = Divisor(tiling.stride);
  job.tiles_per_class = Divisor(static_cast<int>(tiles_per_class));
  job.own_cells = tiling.own_cells;
  job.step_count = segment.count;
  job.gating = program.gating;

  const Frame frame(*chain, tiling, stored.first);
  const auto add_transfer = [&](int tensor, int64_t origin, Reach reach) {
    tensors[job.transfer_count] = tensor;
    job.transfers[job.transfer_count] = {.signal = {},
                                         .origin = frame.first_position(origin),
                                         .channels = static_cast<int>(program.channels[tensor]),
                                         .window = frame.window(reach),
                                         .stored = frame.bounds(ranges.held(tensor), origin)};
    return static_cast<std::int8_t>(job.transfer_count++);
  };
  const auto gates_at = [&](std::optional<int64_t> first_word, int tensor, int64_t origin,
                            Activation activation) {
    if (!first_word) return chain::Gates{};
    const Range all = ranges.extent({tensor});
    return chain::Gates{*first_word + frame.first_position(origin), frame.bounds(all, origin),
                        static_cast<int>(all.size()), static_cast<int>(program.channels[tensor]),
                        activation.slope};
  };
  add_transfer(program.operations[segment.first].x.tensor, 0, chain->source_reach);

  for (int i = 0; i < segment.count; ++i) {
    const Link& link = chain->links[i];
    const Operation& operation = program.operations[segment.first + i];
    const Layer& layer = program.layer_of(operation);
    const auto layout = chain::WeightLayout::of(layer, chain->fold, tiling.stride, link.form);
    const int shift = frame.cells(link.shift);
    chain::Step& step = job.steps[i];
    step = {.moves = link.moves,
            .form = link.form,
            .slices = static_cast<std::int8_t>(layout.slices),
            .pre = {layer.pre.slope},
            .mid = layer.mid,
            .post = layer.post,
            .packed = packed_bytes,
            .shift = shift,
            .turns = layout.turns(),
            .advances = {layout.advance_after(0), layout.advance_after(1)}};
    job.details[i] = {.window = frame.window(link.reach),
                      .needed = frame.bounds(ranges.needed(operation.result), link.origin),
                      .input = frame.bounds(ranges.extent(operation.x), link.operand_origin),
                      .taps = {shift, shift + layout.span() + 1},
                      .layout = layout,
                      .in_channels = static_cast<int>(layer.in_channels),
                      .out_channels = static_cast<int>(layer.out_channels),
                      .weight = {}};
    const auto [pre, mid] = program.gates_of(operation);
    job.gates[i] = {gates_at(pre, operation.x.tensor, link.operand_origin, layer.pre),
                    gates_at(mid, operation.result, link.origin, layer.mid)};
    if (job.gating == chain::Gating::replays) {
      step.pre = {};
      step.mid = {};
    }
    packed_bytes += chain::packed_bytes(layout);
    step.next_packed = i + 1 < segment.count ? packed_bytes : step.packed;
    if (const auto& residual = operation.addend; residual && link.loads_residual) {
      step.load = add_transfer(residual->tensor, link.origin + residual->left, link.reach);
    }
    if (link.is_stored) step.store = add_transfer(operation.result, link.origin, {});
  }
  list_pointwise(*this, std::span(program.operations).subspan(segment.first, segment.count), *chain,
                 frame);
  list_fills(job);
  leave_sums(job);
}

bool fits_chains(const Program& program, const Ranges& ranges, const NetworkShape& shape) {
  // Each layer can move a result by its padding, so this bounds the range that a chain stores.
  int64_t longest = 0;
  int64_t moves = 0;
  for (const Operation& operation : program.operations) {
    longest = std::max(longest, ranges.needed(operation.result).end);
    if (program.gate_count(operation) > 0) {
      longest = std::max({longest, ranges.extent({operation.x.tensor}).end,
                          ranges.extent({operation.result}).end});
    }
    if (operation.layer) moves += program.layer_of(operation).pad_left;
    operation.for_each_operand([&](View view) { moves += view.left; });
  }
  const int64_t positions = longest + 2 * moves;
  const int64_t tiles = positions / chain::group_columns + chain::max_stride;
  return positions < (1 << 28) && shape.batch < (1 << 29) / tiles;
}

}  // namespace atrous::graph
