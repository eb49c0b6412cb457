#include "cpu/scratch.hpp"

#include <array>
#include <cstddef>
#include <vector>

#include "cpu/tiling.hpp"

namespace atrous::cpu {

float* thread_scratch(std::int64_t floats, ScratchUser user) {
  struct alignas(line_floats * sizeof(float)) Line {
    std::array<float, line_floats> values;
  };
  thread_local std::array<std::vector<Line>, 2> of_users;
  std::vector<Line>& lines = of_users[static_cast<std::size_t>(user)];
  const auto needed = static_cast<std::size_t>(ceil_div(floats, line_floats));
  if (lines.size() < needed) lines = std::vector<Line>(needed);
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace atrous::cpu
