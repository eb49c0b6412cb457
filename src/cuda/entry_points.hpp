// Each back end compiles the shared kernels for its own instructions. The forward passes stand
// alone, so that they can be built without the rest.
#pragma once

#include <cstddef>

#include "atrous/atrous.hpp"
#include "layer_links.hpp"

namespace atrous {
class Kernels;
}

namespace atrous::cuda::sm80 {
std::size_t forward_workspace_bytes(const Problem& problem, const Context& context);
void forward(const Problem& problem, const ForwardArgs& args, const Context& context,
             const ForwardLinks& links = {}, bool flips_weights = false);
const Kernels& kernels();
}  // namespace atrous::cuda::sm80

namespace atrous::cuda::sm90 {
std::size_t forward_workspace_bytes(const Problem& problem, const Context& context);
void forward(const Problem& problem, const ForwardArgs& args, const Context& context,
             const ForwardLinks& links = {}, bool flips_weights = false);
/// Also writes `links.y`, for a call that `can_measure` accepts.
void measuring_forward(const Problem& problem, const ForwardArgs& args, const Context& context,
                       const ForwardLinks& links);
const Kernels& kernels();
}  // namespace atrous::cuda::sm90
