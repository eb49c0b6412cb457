#pragma once

#include <cstdint>

namespace atrous::cpu {

/// The calling thread's buffer for tiles, aligned to a cache line and valid until its next call.
/// It is not part of the workspace because `parallel_for` does not say which thread runs a task.
float* thread_scratch(std::int64_t floats);

}  // namespace atrous::cpu
