#pragma once

#include <cstdint>

#include "atrous/problem.hpp"
#include "atrous/views.hpp"

namespace atrous {

/// post(mid(conv1d(pad(pre(norm(x))), weight, dilation) + bias) + residual), for any size of x.
struct Layer {
  std::int64_t in_channels = 0;
  std::int64_t out_channels = 0;
  std::int64_t kernel_size = 1;
  std::int64_t dilation = 1;
  std::int64_t pad_left = 0;  ///< Zeros, added after `pre`.
  std::int64_t pad_right = 0;

  Norm norm = Norm::none;  ///< A network takes no Norm::batch.
  double eps = 1e-5;
  Activation pre{};
  Activation mid{};
  Activation post{};
};

struct LayerWeights {
  Array weight{};        ///< (out_channels, in_channels, kernel_size).
  Array bias{};          ///< Absent means 0.
  Array gamma{};         ///< Absent means 1.
  Array beta{};          ///< Absent means 0.
  Array running_mean{};  ///< These two go with Norm::running.
  Array running_var{};
};

}  // namespace atrous
