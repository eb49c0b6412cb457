#pragma once

#include <algorithm>

#include "pass.hpp"

namespace atrous::pass {

/// Drops the taps at either end that read only padding, so that a dilation beyond a short row costs
/// nothing. The weights keep their old distance from channel to channel.
inline Filter without_idle_taps(Filter filter) {
  const int64_t last_start = filter.first + (filter.length - 1) * filter.stride;
  const int64_t last = std::clamp((filter.values.length - 1 - filter.first) / filter.dilation,
                                  int64_t{0}, filter.kernel_size - 1);
  const int64_t first =
      std::clamp((filter.dilation - 1 - last_start) / filter.dilation, int64_t{0}, last);
  filter.weight.data =
      static_cast<const char*>(filter.weight.data) + first * size_of(filter.weight.type);
  filter.first += first * filter.dilation;
  filter.kernel_size = last - first + 1;
  return filter;
}

}  // namespace atrous::pass
