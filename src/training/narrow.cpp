#include "training/narrow.hpp"

#include <algorithm>
#include <utility>

namespace atrous {

const narrow::Kernels* narrow::find_kernels([[maybe_unused]] Backend backend,
                                            [[maybe_unused]] const Context& context) {
#ifdef ATROUS_CUDA_VERSION
  const std::size_t limit = context.shared_memory_limit;
  if (backend == Backend::cuda_wgmma && (limit == 0 || limit >= shared_bytes)) {
    return &cuda::sm90::narrow_kernels();
  }
#endif
  return nullptr;
}

namespace training {
namespace {

narrow::Saved* saved_by(const Run& run, const Operation& operation) {
  return run.note<narrow::Saved>(run.plan.notes[operation.result].table);
}

bool is_first_reader(const Program& program, const Operation& operation) {
  const Operation* first = nullptr;
  for (const Operation& other : program.operations) {
    other.for_each_operand([&](View view) {
      if (first == nullptr && view.tensor == operation.x.tensor) first = &other;
    });
    if (first != nullptr) break;
  }
  return first == &operation;
}

/// Leaves the statistics' gradient to the layer before, or else adds it in a pass of its own.
void hand_over(Backward& backward, const Operation& operation, const narrow::Backward& job,
               Block handover) {
  Run& run = backward.run;
  const int x = operation.x.tensor;
  if (follows_narrow_layer(run.plan, operation) && !backward.debts.contains(x)) {
    const bool is_final =
        backward.gradients.has_one_term(x) && is_first_reader(run.program, operation);
    backward.debts[x] = {{job.args.x, job.saved, job.handover, is_final}, std::move(handover)};
    return;
  }
  run.launch(0, [&](const Context& context) {
    run.kernels.add_statistics_gradient(
        run.plan.problem_of(operation),
        {job.args.x, job.saved->norms, job.handover->mean_gradients, job.args.dx}, context);
  });
}

}  // namespace

bool follows_narrow_layer(const Plan& plan, const Operation& operation) {
  return plan.notes[operation.result].is_narrow && plan.notes[operation.x.tensor].is_narrow &&
         plan.program->is_whole(operation.x);
}

void run_narrow_layer(Run& run, const Operation& operation, const ForwardArgs& args) {
  const narrow::Kernels& kernels = *run.plan.narrow_kernels;
  const Problem problem = run.plan.problem_of(operation);
  narrow::Forward job{.args = args, .saved = saved_by(run, operation)};
  if (follows_narrow_layer(run.plan, operation)) job.x_sums = run.sums_of(operation.x);
  job.y_sums = run.measure(operation.result, narrow::channels, kernels.parts(problem)).data;
  run.launch(kernels.workspace_bytes(problem, narrow::Direction::forward, run.context),
             [&](const Context& context) { kernels.forward(problem, job, context); });
}

void differentiate_narrow_layer(Backward& backward, const Operation& operation) {
  Run& run = backward.run;
  const narrow::Kernels& kernels = *run.plan.narrow_kernels;
  const Problem problem = run.plan.problem_of(operation);
  const auto debt = backward.debts.extract(operation.result);
  const Buffer dy = backward.take_dy(operation);
  const LayerGradients targets = backward.targets_of(operation);
  Block handover = run.take_bytes(sizeof(narrow::Handover));
  narrow::Backward job{.args = {.dy = dy.signal,
                                .x = run.signal(operation.x),
                                .weight = run.weights.of_layers[operation.layer.value_or(0)].weight,
                                .dweight = targets.weight,
                                .dbias = targets.bias,
                                .dgamma = targets.gamma,
                                .dbeta = targets.beta},
                       .saved = saved_by(run, operation),
                       .owed = debt ? debt.mapped().owed : narrow::Owed{},
                       .handover = static_cast<narrow::Handover*>(handover.get())};

  Buffer whole_dy;
  if (operation.addend && backward.wants(*operation.addend)) {
    whole_dy = debt ? run.take(run.plan.extent_of(operation)) : dy;
    if (debt) job.whole_dy = whole_dy.signal;
  }
  const auto add_to_addend = [&] {
    if (whole_dy.signal.data == nullptr) return;
    backward.gradients.add(backward.read_by(operation, operation.addend.value_or(View{})),
                           std::exchange(whole_dy, {}));
  };
  const auto launch = [&] {
    run.launch(kernels.workspace_bytes(problem, narrow::Direction::backward, run.context),
               [&](const Context& context) { kernels.backward(problem, job, context); });
  };

  // The kernel can read the whole dy as it writes it, but no sum with other terms can.
  if (!debt || !backward.gradients.has_any(operation.x.tensor)) add_to_addend();
  if (backward.wants(operation.x)) {
    backward.gradients.accumulate(
        backward.all_of(operation.x),
        [&](Signal addend, MutableSignal dx) {
          job.args.dx_addend = addend;
          job.args.dx = dx;
          launch();
        },
        /*may_overwrite=*/true);
  } else if (debt || has_any(targets)) {
    launch();
  }
  add_to_addend();
  if (backward.wants(operation.x)) hand_over(backward, operation, job, std::move(handover));
}

}  // namespace training
}  // namespace atrous
