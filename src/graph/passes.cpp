#include "graph/passes.hpp"

#include "graph/access.hpp"
#include "graph/refuse.hpp"
#include "pass_kernels.hpp"

namespace atrous::graph {
namespace {

pass::Values shaped_like(const Plan& plan, View view) {
  return {.batch = plan.shape.batch,
          .channels = view.channels,
          .length = plan.ranges.extent(view).size(),
          .type = plan.shape.type};
}

/// The kernels see just the positions of x that the needed results read. Those start or end with x
/// wherever padding is read.
class PassRunner {
 public:
  PassRunner(const Plan& plan, const Operation& operation, const NetworkArgs& args,
             std::byte* arena, const Context& context)
      : plan_(plan),
        operation_(operation),
        args_(args),
        arena_(arena),
        context_(context),
        kernels_(pass_kernels(plan.backend)),
        needed_(plan.ranges.needed(operation.result)),
        access_(access_of(*plan.program, operation)),
        read_(access_.reads(needed_, plan.ranges.extent(operation.x).size())) {
    // A table of positions has the rows of its own pass.
    if (operation.pass.has_position_norm() && !operation.is_pointwise()) {
      read_ = {0, plan.ranges.extent(operation.x).size()};
    }
  }

  void operator()(const Pass::Map& end) const {
    pass::Map map{values(), end.merge, end.spread, result()};
    map.spread.length = needed_.size();
    if (end.merges()) {
      map.values.channels = plan_.program->channels[operation_.result];
      map.values.length = needed_.size();
      map.merge.first += needed_.first - read_.first * end.merge.count;
      if (end.rest) map.merge.rest = signal(*end.rest, read_.first);
    } else {
      map.spread.first = first_read();
    }
    kernels_.map(map, context_);
  }

  void operator()(const Pass::Filter& end) const {
    kernels_.filter({.values = values(),
                     .weight = args_.weights[end.weights].weight,
                     .bias = args_.weights[end.weights].bias,
                     .kernel_size = end.layer.kernel_size,
                     .dilation = end.layer.dilation,
                     .stride = end.layer.stride,
                     .first = first_read(),
                     .length = needed_.size(),
                     .after = bound(end.after, needed_.first),
                     .result = result()},
                    context_);
  }

  void operator()(const Pass::Measure& /*end*/) const {
    pass::Measure measure = measure_of(plan_, operation_);
    measure.values = values();
    measure.moments = plan_.moments(operation_.result, arena_);
    kernels_.measure(measure, context_);
  }

  void operator()(const Pass::Softmax& end) const {
    kernels_.softmax({values(), end.is_log, result()}, context_);
  }

  void operator()(const Pass::Wide& /*end*/) const { refuse("a wide layer is no pass"); }

 private:
  [[nodiscard]] MutableSignal signal(View view, int64_t first) const {
    return plan_.signal(view, first, args_, arena_);
  }
  [[nodiscard]] MutableSignal result() const { return signal({operation_.result}, needed_.first); }

  [[nodiscard]] int64_t first_read() const { return access_.window(needed_).first - read_.first; }

  [[nodiscard]] pass::Values values() const {
    pass::Values values = shaped_like(plan_, operation_.x);
    values.length = read_.size();
    values.x = signal(operation_.x, read_.first);
    values.steps = bound(operation_.pass.steps, (access_.phases > 1 ? needed_ : read_).first);
    return values;
  }

  [[nodiscard]] pass::Steps bound(const std::vector<Step>& steps, int64_t first) const {
    pass::Steps result;
    for (const Step& step : steps) {
      pass::Step& settings = result.list[result.count++] = step.settings;
      if (step.weights) settings.weights = args_.weights[*step.weights];
      if (step.moments) settings.moments = plan_.moments(step.moments->tensor, arena_);
      if (!step.operand) continue;
      settings.operand = signal(*step.operand, settings.is_stretched ? 0 : first);
      if (step.operand->channels == 1) settings.operand.channel_stride = 0;
    }
    return result;
  }

  const Plan& plan_;
  const Operation& operation_;
  const NetworkArgs& args_;
  std::byte* arena_;
  const Context& context_;
  const PassKernels& kernels_;
  Range needed_;
  Access access_;
  Range read_;
};

}  // namespace

pass::Measure measure_of(const Plan& plan, const Operation& operation) {
  const Graph::Normalize& norm = operation.ending<Pass::Measure>()->norm;
  pass::Values values = shaped_like(plan, operation.x);
  values.length = plan.ranges.needed(operation.result).size();
  return {values, norm.statistics, norm.groups, static_cast<float>(norm.eps)};
}

void run_pass(const Plan& plan, const Operation& operation, const NetworkArgs& args,
              std::byte* arena, const Context& context) {
  std::visit(PassRunner(plan, operation, args, arena, context), operation.pass.end);
}

void copy_output(const Plan& plan, std::size_t output, const NetworkArgs& args, std::byte* arena,
                 const Context& context) {
  const View view = plan.program->outputs[output];
  pass::Map copy{.values = shaped_like(plan, view), .result = args.outputs[output]};
  copy.values.x = plan.signal(view, 0, args, arena);
  copy.spread.length = copy.values.length;
  pass_kernels(plan.backend).map(copy, context);
}

}  // namespace atrous::graph
