#include "graph/passes.hpp"

#include "pass_kernels.hpp"

namespace atrous::graph {
namespace {

pass::Values shaped_like(const Plan& plan, View view) {
  return {.batch = plan.shape.batch,
          .channels = view.channels,
          .length = plan.ranges.extent(view).size(),
          .type = plan.shape.type};
}

/// A pass that moves or measures values covers whole tensors, so its needed range starts at 0.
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
        needed_(plan.ranges.needed(operation.result)) {}

  void operator()(const Pass::Map& end) const {
    pass::Map map{values(), end.merge, end.spread, result()};
    map.spread.length = needed_.size();
    if (!end.spreads()) map.values.length = needed_.size();
    if (end.merges()) map.values.channels = plan_.program->channels[operation_.result];
    if (end.rest) map.merge.rest = signal(*end.rest, 0);
    kernels_.map(map, context_);
  }

  void operator()(const Pass::Filter& end) const {
    kernels_.filter({.values = values(),
                     .weight = args_.weights[end.weights].weight,
                     .bias = args_.weights[end.weights].bias,
                     .kernel_size = end.layer.kernel_size,
                     .dilation = end.layer.dilation,
                     .stride = end.layer.stride,
                     .first = -end.layer.pad_left,
                     .length = needed_.size(),
                     .after = bound(end.after),
                     .result = result()},
                    context_);
  }

  void operator()(const Pass::Measure& /*end*/) const {
    pass::Measure measure = measure_of(plan_, operation_);
    measure.values = values();
    measure.moments = table(operation_.result);
    kernels_.measure(measure, context_);
  }

  void operator()(const Pass::Softmax& end) const {
    pass::Softmax softmax{values(), end.is_log, result()};
    softmax.values.length = needed_.size();
    kernels_.softmax(softmax, context_);
  }

 private:
  [[nodiscard]] MutableSignal signal(View view, int64_t first) const {
    return plan_.signal(view, first, args_, arena_);
  }
  [[nodiscard]] MutableSignal result() const { return signal({operation_.result}, needed_.first); }
  [[nodiscard]] pass::Moments* table(int tensor) const {
    return reinterpret_cast<pass::Moments*>(arena_ + plan_.storage[tensor].place);
  }

  [[nodiscard]] pass::Values values() const {
    pass::Values values = shaped_like(plan_, operation_.x);
    values.x = signal(operation_.x, needed_.first);
    values.steps = bound(operation_.pass.steps);
    return values;
  }

  [[nodiscard]] pass::Steps bound(const std::vector<Step>& steps) const {
    pass::Steps result;
    for (const Step& step : steps) {
      pass::Step& settings = result.list[result.count++] = step.settings;
      if (step.weights) settings.weights = args_.weights[*step.weights];
      if (step.moments) settings.moments = table(step.moments->tensor);
      if (!step.operand) continue;
      settings.operand = signal(*step.operand, settings.is_stretched ? 0 : needed_.first);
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
};

}  // namespace

pass::Measure measure_of(const Plan& plan, const Operation& operation) {
  const Graph::Normalize& norm = operation.ending<Pass::Measure>()->norm;
  return {shaped_like(plan, operation.x), norm.statistics, norm.groups,
          static_cast<float>(norm.eps)};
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
