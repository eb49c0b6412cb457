#include "cuda/entry_points.hpp"
#include "cuda/forward.cuh"
#include "cuda/sm80/arch.cuh"

namespace atrous::cuda::sm80 {

std::size_t forward_workspace_bytes(const Problem& problem, const Context& /*context*/) {
  return ForwardWorkspace(problem, nullptr).bytes;
}

void forward(const Problem& problem, const ForwardArgs& args, const Context& context,
             const ForwardLinks& links, bool flips_weights) {
  cuda::forward<Arch>(problem, args, context, links, flips_weights);
}

}  // namespace atrous::cuda::sm80
