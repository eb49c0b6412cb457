#pragma once

#include <cstdint>

#include "atrous/problem.hpp"
#include "atrous/views.hpp"

namespace atrous {

/// post(mid(conv1d(pad(pre(norm(x))), weight, dilation) + bias) + residual), for any size of x.
struct Layer {
  enum class Form : std::uint8_t {
    dense,
    /// Its pads are the positions that the full result loses. It has dilation 1, and a stride of
    /// at most its kernel size.
    transposed,
    depthwise,  ///< One filter for each channel.
  };

  std::int64_t in_channels = 0;
  std::int64_t out_channels = 0;
  std::int64_t kernel_size = 1;
  std::int64_t dilation = 1;
  std::int64_t pad_left = 0;  ///< Zeros, added after `pre`.
  std::int64_t pad_right = 0;

  Norm norm = Norm::none;  ///< A network takes no Norm::batch.
  double eps = 1e-5;
  Activation pre{};  ///< These three take the kinds that have no weights.
  Activation mid{};
  Activation post{};

  std::int64_t stride = 1;
  Form form = Form::dense;
};

/// The parameters of a layer, a norm or an activation.
struct LayerWeights {
  /// A layer's is (out_channels, in_channels, kernel_size), with the first two swapped if it is
  /// transposed, and (channels, 1, kernel_size) if it is depthwise.
  Array weight{};
  Array bias{};          ///< Absent means 0.
  Array gamma{};         ///< Absent means 1.
  Array beta{};          ///< Absent means 0.
  Array running_mean{};  ///< These two go with Norm::running.
  Array running_var{};
};

}  // namespace atrous
