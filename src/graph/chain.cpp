#include "graph/chain.hpp"

#include <algorithm>
#include <numeric>
#include <span>

namespace atrous::graph {
namespace {

constexpr int nothing = -1;
/// Adding a stacked head's levels takes about as long as this many matrix instructions.
constexpr int stacking_instructions = 32;

class ChainMaker {
 public:
  ChainMaker(const Program& program, int first, int count)
      : program_(program),
        operations_(std::span(program.operations).subspan(first, count)),
        count_(count),
        values_(source()),
        kept_(source()) {
    chain_.first = first;
    chain_.links.resize(count);
  }

  std::optional<Chain> make() {
    if (!choose_fold() || !fits_pointwise()) return std::nullopt;
    for (int i = 0; i < count_; ++i) {
      if (!assign_registers(i)) return std::nullopt;
      align(i);
      choose_form(i);
    }
    if (!measure_reaches() || count_transfers() > chain::max_transfers) return std::nullopt;
    choose_stride();
    return chain_;
  }

 private:
  [[nodiscard]] int source() const { return operations_.front().x.tensor; }
  [[nodiscard]] const Layer& layer(int i) const { return program_.layer_of(operations_[i]); }
  [[nodiscard]] int residual(int i) const {
    return operations_[i].addend.value_or(View{nothing}).tensor;
  }

  /// The link that gives a tensor, if one does.
  [[nodiscard]] int maker_of(int tensor) const {
    const auto found = std::ranges::find(operations_, tensor, &Operation::result);
    return found == operations_.end() ? nothing : static_cast<int>(found - operations_.begin());
  }
  [[nodiscard]] int64_t origin_of(int tensor) const {
    return tensor == source() ? 0 : chain_.links[maker_of(tensor)].origin;
  }
  [[nodiscard]] int next_reader(int tensor, int after) const {
    int i = after + 1;
    while (i < count_ && operations_[i].x.tensor != tensor && residual(i) != tensor) ++i;
    return tensor == nothing ? count_ : i;
  }

  bool choose_fold() {
    int64_t channels = 0;
    for (int i = 0; i < count_; ++i) {
      if (!operations_[i].layer) return false;
      const View x = operations_[i].x;
      if (!program_.has_all_channels(x) ||
          !program_.has_all_channels(operations_[i].addend.value_or(x)))
        return false;
      // The kernel applies `pre` as it rounds, which needs a result no larger than the input.
      const Activation pre = layer(i).pre;
      if (pre.kind != Activation::Kind::leaky_relu || pre.slope > 1) return false;
      channels = std::max({channels, layer(i).in_channels, layer(i).out_channels});
    }
    chain_.fold = channels <= chain::rows / 2 ? 2 : 1;
    return channels <= chain::rows;
  }

  /// A mask is read from memory, at positions that other tiles own too.
  [[nodiscard]] bool fits_pointwise() const {
    int count = 0;
    bool makes_mask = false;
    for (const Operation& operation : operations_) {
      operation.chained.for_each([&](const Step& step) {
        ++count;
        makes_mask |= step.operand && maker_of(step.operand->tensor) != nothing;
      });
    }
    return count <= chain::max_pointwise && !makes_mask;
  }

  /// Only the first step loads its operand. `kept_` holds the tensor that is read soonest.
  bool assign_registers(int i) {
    Link& link = chain_.links[i];
    const int x = operations_[i].x.tensor;
    if (x != values_ && x != kept_) return false;
    link.moves.recalls = x != values_;
    link.moves.adds_kept = residual(i) != nothing;
    if (residual(i) == nothing) {
      link.moves.keeps = next_reader(x, i) < next_reader(kept_, i);
    } else if (residual(i) == x) {
      link.moves.keeps = x != kept_;
    } else if (residual(i) != kept_) {
      link.loads_residual = true;
      kept_ = residual(i);
      if (const int maker = maker_of(kept_); maker != nothing) chain_.links[maker].is_stored = true;
    }
    if (link.moves.keeps) kept_ = x;
    // What was loaded covers only this step's results.
    if (link.loads_residual) kept_ = nothing;
    values_ = operations_[i].result;
    link.is_stored = program_.last_readers[values_] >= chain_.first + count_;
    return true;
  }

  /// A result lies where its residual does. Without one, it lies at its first tap, so that the
  /// columns that it does not need are the last ones.
  void align(int i) {
    Link& link = chain_.links[i];
    const Operation& operation = operations_[i];
    link.operand_origin = origin_of(operation.x.tensor);
    const int64_t at_first_tap = link.operand_origin - operation.x.left + layer(i).pad_left;
    const bool is_free = link.loads_residual && maker_of(residual(i)) == nothing;
    link.origin = operation.addend && !is_free ? origin_of(residual(i)) - operation.addend->left
                                               : at_first_tap;
    link.shift = link.origin - at_first_tap;
  }

  /// Both of a head's forms leave a result at its first tap.
  void choose_form(int i) {
    Link& link = chain_.links[i];
    if (link.shift != 0 || layer(i).out_channels > chain::head_channels) return;
    const auto instructions = [&](chain::Form form) {
      return chain::WeightLayout::of(layer(i), chain_.fold, 1, form).instructions();
    };
    const int saved = instructions(chain::Form::plain) - instructions(chain::Form::stacked);
    if (saved > stacking_instructions) link.form = chain::Form::stacked;
    if (is_exact(program_, operations_[i])) link.form = chain::Form::exact;
  }

  bool measure_reaches() {
    // Those of the source, and then of each result.
    std::vector<std::optional<Reach>> reaches(count_ + 1);
    const auto extend = [&](int tensor, Reach reach) {
      std::optional<Reach>& known = reaches[maker_of(tensor) + 1];
      known = cover(known.value_or(reach), reach);
      chain_.reach = cover(chain_.reach, reach);
    };
    for (int i = count_ - 1; i >= 0; --i) {
      Link& link = chain_.links[i];
      if (link.is_stored) extend(operations_[i].result, {});
      link.reach = reaches[i + 1].value_or(Reach{});
      extend(operations_[i].x.tensor,
             {link.reach.left + link.shift, link.reach.right + link.shift + span_of(layer(i))});
      if (link.moves.adds_kept && !link.loads_residual) extend(residual(i), link.reach);
      // A tile can load again only what it has stored itself.
      const bool reloads = link.loads_residual && maker_of(residual(i)) != nothing;
      if (reloads && link.reach != Reach{}) return false;
    }
    chain_.source_reach = reaches[0].value_or(Reach{});
    return true;
  }

  static Reach cover(Reach a, Reach b) {
    return {std::min(a.left, b.left), std::max(a.right, b.right)};
  }

  [[nodiscard]] int count_transfers() const {
    int transfers = 1;
    for (const Link& link : chain_.links) transfers += link.loads_residual + link.is_stored;
    return transfers;
  }

  void choose_stride() {
    int64_t common = 0;
    for (int i = 0; i < count_; ++i) {
      common = std::gcd(common, chain_.links[i].shift);
      if (layer(i).kernel_size > 1) common = std::gcd(common, layer(i).dilation);
    }
    chain_.largest_stride = common == 0 || common > chain::max_stride ? 1 : common;
  }

  const Program& program_;
  std::span<const Operation> operations_;
  int count_;
  Chain chain_;
  int values_;
  int kept_;
};

}  // namespace

bool is_exact(const Program& program, const Operation& operation) {
  const Layer& layer = program.layer_of(operation);
  if (layer.kernel_size > 1 || layer.out_channels > chain::head_channels) return false;
  const int reader = program.last_readers[operation.result];
  return reader == std::ssize(program.operations) || !program.operations[reader].layer;
}

std::optional<Chain> make_chain(const Program& program, int first, int count) {
  return ChainMaker(program, first, count).make();
}

}  // namespace atrous::graph
