#pragma once

#include <cmath>
#include <cstdint>

#include "atrous/views.hpp"
#include "host_device.hpp"

// BatchNorm's per-channel arithmetic, the same on every back end.
namespace atrous {

ATROUS_HOST_DEVICE inline ChannelNorm make_channel_norm(double mean, double variance, double eps,
                                                        double gamma, double beta) {
  const double inv_std = 1 / std::sqrt(variance + eps);
  const double scale = gamma * inv_std;
  const auto rounded_mean = static_cast<float>(mean);
  // The shift takes up what rounding the mean loses, which matters when |mean| >> std.
  const double lost = std::isfinite(mean) ? rounded_mean - mean : 0;
  return {rounded_mean, static_cast<float>(scale), static_cast<float>(beta + lost * scale),
          static_cast<float>(inv_std)};
}

ATROUS_HOST_DEVICE inline double unbiased(double variance, std::int64_t count) {
  return variance * static_cast<double>(count) / static_cast<double>(count - 1);
}

ATROUS_HOST_DEVICE inline double running_average(double old, double value, double momentum) {
  return (1 - momentum) * old + momentum * value;
}

}  // namespace atrous
