// What the layers of a training pass do for each other, and what it does for all of them at once.
#pragma once

namespace atrous {

/// The sums of a channel's values and of their squares, in part of a tensor.
struct alignas(16) MomentSums {
  double values;
  double squares;
};

struct MeasuredSums {
  MomentSums* data = nullptr;  ///< (channel, part)
  int parts = 0;
};

/// Each is optional.
struct ForwardLinks {
  MeasuredSums x{};  ///< Otherwise a norm with batch statistics measures x itself.
  MeasuredSums y{};  ///< For the epilogue to write.
  const void* packed_weights = nullptr;
};

}  // namespace atrous
