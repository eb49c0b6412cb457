#pragma once

#include <cstdint>

namespace atrous::test {

/// How often this thread has taken memory from the heap.
std::int64_t count_allocations();

}  // namespace atrous::test
