#include "training/signs.hpp"

#include <utility>

#include "atrous/training.hpp"
#include "backends.hpp"
#include "training/jobs.hpp"
#include "validate.hpp"

namespace atrous::training {

std::optional<Rectify> split_off_signs(Problem& problem, ForwardArgs& args, LayerSigns signs) {
  Rectify rectify{.extent = output_extent(problem), .x = args.y};
  const bool hides_mid = args.residual.data != nullptr || !problem.post.is_identity();
  const bool stops_early = signs.mid_input.data != nullptr || (signs.mid != nullptr && hides_mid);
  if (stops_early) {
    // The kernel stops at the bias, and the job does the rest.
    rectify.mid_slope = std::exchange(problem.mid, {}).slope;
    rectify.addend = std::exchange(args.residual, {});
    rectify.post_slope = std::exchange(problem.post, {}).slope;
    rectify.mid_signs = signs.mid;
    rectify.post_signs = signs.post;
    rectify.result = args.y;
    if (signs.mid_input.data != nullptr) rectify.x = args.y = signs.mid_input;
  } else {
    // The last activation's output has the signs of its input.
    rectify.post_slope = (signs.mid != nullptr ? problem.mid : problem.post).slope;
    rectify.post_signs = signs.mid != nullptr ? signs.mid : signs.post;
  }
  if (!stops_early && signs.mid == nullptr && signs.post == nullptr) return std::nullopt;
  return rectify;
}

}  // namespace atrous::training

namespace atrous {

std::size_t mid_signs_bytes(const Problem& problem) {
  validate(problem);
  return problem.mid.is_identity() ? 0 : training::output_extent(problem).sign_bytes();
}

void forward(const Problem& problem, const ForwardArgs& args, void* mid_signs,
             const Context& context) {
  if (mid_signs == nullptr || mid_signs_bytes(problem) == 0) return forward(problem, args, context);
  validate(problem, args);
  validate_workspace(context, forward_workspace_bytes(problem, context));
  Problem layer = problem;
  ForwardArgs own = args;
  const auto rest = training::split_off_signs(layer, own, {static_cast<std::uint8_t*>(mid_signs)});
  selected_kernels(context).forward(layer, own, context);
  if (rest) training::job_runner(selected_backend(context)).run(*rest, context);
}

}  // namespace atrous
