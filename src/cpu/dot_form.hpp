#pragma once

#include "cpu/conv_job.hpp"

namespace atrous::cpu {

/// The forward pass over too few positions to fill vectors. All that an output position reads is
/// gathered into a column, and each filter, where the caller keeps it, meets each column in a dot
/// product. So the weights pass once, in order.
class DotForm {
 public:
  static bool is_faster(const ConvJob& job);

  explicit DotForm(const ConvJob& job);

  [[nodiscard]] static int64_t tile_count() { return 1; }
  [[nodiscard]] int64_t workspace_floats() const;

  void run(Array weight, float* columns, const Epilogue& epilogue, const Context& context) const;

 private:
  void gather(Range channels, float* columns) const;

  ConvJob job_;
  Tile tile_;
  Stager stager_;
  int64_t column_stride_;
};

}  // namespace atrous::cpu
