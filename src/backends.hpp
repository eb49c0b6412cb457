#pragma once

#include "kernels.hpp"

namespace atrous {

/// The kernels of `selected_backend(context)`.
const Kernels& selected_kernels(const Context& context);

}  // namespace atrous
