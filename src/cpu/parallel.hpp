#pragma once

#include <cstdint>
#include <functional>

#include "atrous/context.hpp"

namespace atrous::cpu {

template <class Task>
void run_tasks(const Context& context, std::int64_t count, const Task& task) {
  if (count > 1 && context.parallel_for) {
    context.parallel_for(count, std::cref(task));
  } else {
    for (std::int64_t index = 0; index < count; ++index) task(index);
  }
}

}  // namespace atrous::cpu
