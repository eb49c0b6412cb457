#pragma once

#include <array>

#include "cpu/elements.hpp"
#include "cpu/tiling.hpp"

namespace atrous::cpu {

struct ConvShape {
  int64_t batch;
  int64_t in_channels;
  int64_t out_channels;
  int64_t out_length;
  bool transposed;  ///< The weights are flipped, and their two kinds of channel change places.
};

/// Reads the weights of four consecutive output channels together, for packing.
class FourFilters {
 public:
  using Values = std::array<float, 4>;

  FourFilters(Array weight, const ConvShape& shape, int64_t taps, int64_t first_output)
      : weight_(weight),
        channel_stride_(shape.transposed ? shape.out_channels * taps : taps),
        tap_stride_(shape.transposed ? -1 : 1) {
    for (int64_t i = 0; i < 4; ++i) {
      // Outputs past the last repeat it. Their sums are never read.
      const int64_t output = std::min(first_output + i, shape.out_channels - 1);
      starts_[i] = shape.transposed ? (output + 1) * taps - 1 : output * shape.in_channels * taps;
    }
  }

  [[nodiscard]] Values at(int64_t channel, int64_t tap) const {
    const int64_t offset = channel * channel_stride_ + tap * tap_stride_;
    return {read(weight_, starts_[0] + offset), read(weight_, starts_[1] + offset),
            read(weight_, starts_[2] + offset), read(weight_, starts_[3] + offset)};
  }

 private:
  Array weight_;
  int64_t channel_stride_;
  int64_t tap_stride_;
  std::array<int64_t, 4> starts_{};
};

}  // namespace atrous::cpu
