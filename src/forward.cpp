#include "atrous/atrous.hpp"
#include "backends.hpp"
#include "validate.hpp"

namespace atrous {

std::size_t forward_workspace_bytes(const Problem& problem, const Context& context) {
  validate(problem);
  return selected_kernels(context).forward_workspace_bytes(problem, context);
}

void forward(const Problem& problem, const ForwardArgs& args, const Context& context) {
  validate(problem, args);
  const Kernels& kernels = selected_kernels(context);
  validate_workspace(context, kernels.forward_workspace_bytes(problem, context));
  kernels.forward(problem, args, context);
}

void batch_moments(const Problem& problem, Signal x, double* moments, const Context& context) {
  validate_moments(problem, x, moments);
  const Kernels& kernels = selected_kernels(context);
  validate_workspace(context, kernels.forward_workspace_bytes(problem, context));
  kernels.batch_moments(problem, x, moments, context);
}

}  // namespace atrous
