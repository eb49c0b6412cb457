#pragma once

#include <string>

namespace atrous {

/// What keeps the CUDA kernels from every GPU: the build or the driver. Empty if neither does.
std::string cuda_obstacle();

/// What makes every call on the current GPU fail, such as an earlier kernel's bad access. Empty if
/// nothing does.
std::string gpu_fault();

namespace cuda {

std::string device_fault();

/// Empty unless a driver is installed, and is too old for the toolkit that built the library.
std::string old_driver();

}  // namespace cuda
}  // namespace atrous
