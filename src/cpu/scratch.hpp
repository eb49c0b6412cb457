#pragma once

#include <cstdint>

namespace atrous::cpu {

/// Whose memory it is. A sample's lasts while kernels take theirs.
enum class ScratchUser : std::uint8_t { kernel, sample };

/// The calling thread's own memory, aligned to a cache line. It lasts until the user's next call.
/// It is not part of the workspace because `parallel_for` does not say which thread runs a task.
float* thread_scratch(std::int64_t floats, ScratchUser user = ScratchUser::kernel);

}  // namespace atrous::cpu
