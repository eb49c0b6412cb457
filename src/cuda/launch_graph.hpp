// A call's launches as a CUDA graph. It is built node by node, as a stream's capture would make
// other threads' synchronisations fail.
#pragma once

#include <functional>

#include "atrous/context.hpp"

namespace atrous::cuda {

using GraphLaunch = std::function<void(const Context&)>;

/// Calls `launch_all`, but runs none of its kernels. Empty if they are fewer than `least`, or the
/// driver refuses the graph.
GraphLaunch record_launches(const std::function<void()>& launch_all, int least);

bool is_capturing(const Context& context);

}  // namespace atrous::cuda
