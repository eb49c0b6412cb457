#pragma once

#include <string>

namespace atrous {

/// What keeps the CUDA kernels from every GPU: the build or the driver. Empty if neither does.
std::string cuda_obstacle();

namespace cuda {

/// Empty unless a driver is installed, and is too old for the toolkit that built the library.
std::string old_driver();

}  // namespace cuda
}  // namespace atrous
