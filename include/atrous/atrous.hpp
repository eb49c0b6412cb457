#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "atrous/context.hpp"
#include "atrous/problem.hpp"
#include "atrous/views.hpp"

// All pointers are on the context's device. Outputs overlap neither inputs nor each other.
namespace atrous {

struct ForwardArgs {
  Signal x{};
  Array weight{};  ///< (out_channels, in_channels, kernel_size).
  Array bias{};
  Signal residual{};  ///< Optional, shaped like y.
  Array gamma{};      ///< Absent means 1.
  Array beta{};       ///< Absent means 0.

  /// Norm::running reads these two. Norm::batch updates them if present, as PyTorch does.
  MutableArray running_mean{};
  MutableArray running_var{};
  std::int64_t* batches_tracked = nullptr;  ///< Optional. Norm::batch adds one.
  std::optional<double> momentum = 0.1;     ///< Empty: the average over `batches_tracked`.

  MutableSignal y{};
  ChannelNorm* saved_norm = nullptr;  ///< Optional output for `backward`: in_channels entries.
};

struct BackwardArgs {
  Signal dy{};
  Signal x{};
  Array weight{};
  Array bias{};                             ///< Read only if `mid` is not the identity.
  Signal y{};                               ///< Needed only if `post` is not the identity.
  const ChannelNorm* saved_norm = nullptr;  ///< Needed with a norm.
  bool residual_is_x = false;               ///< Adds the residual's gradient to dx.

  // Each gradient is optional, and is overwritten. An absent one costs nothing.
  MutableSignal dx{};
  MutableSignal dresidual{};  ///< Equals dy if `post` is the identity.
  MutableArray dweight{};
  MutableArray dbias{};
  MutableArray dgamma{};
  MutableArray dbeta{};
};

/// Workspace for `forward` or `batch_moments`. The context's own workspace is ignored.
std::size_t forward_workspace_bytes(const Problem& problem, const Context& context);
void forward(const Problem& problem, const ForwardArgs& args, const Context& context);

/// Workspace for `backward` with these gradients present. The context's own workspace is ignored.
std::size_t backward_workspace_bytes(const Problem& problem, const BackwardArgs& args,
                                     const Context& context);
void backward(const Problem& problem, const BackwardArgs& args, const Context& context);

// For statistics shared between devices: combine each device's `batch_moments`, run `forward` and
// `backward` on the result with Norm::running, then finish dx with `add_statistics_gradient`.

/// Writes x's in_channels means, then its in_channels biased variances. Zeros for an empty batch.
void batch_moments(const Problem& problem, Signal x, double* moments, const Context& context);

struct StatisticsGradientArgs {
  Signal x{};
  const ChannelNorm* saved_norm = nullptr;
  /// dbeta, then dgamma, each summed over all devices and divided by the values in a channel.
  const float* mean_gradients = nullptr;
  MutableSignal dx{};
};

/// dx -= scale * (mean dbeta + (x - mean) * inv_std * mean dgamma). Needs no workspace.
void add_statistics_gradient(const Problem& problem, const StatisticsGradientArgs& args,
                             const Context& context);

}  // namespace atrous
