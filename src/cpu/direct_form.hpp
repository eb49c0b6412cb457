#pragma once

#include "cpu/conv_job.hpp"

namespace atrous::cpu {

/// One product for each weight and position. A task takes a tile of positions and a block of output
/// channels, whose sums stay in L2 while the input passes in chunks. The weights are read where the
/// caller keeps them, or else a chunk at a time from a copy.
class DirectForm {
 public:
  static constexpr int64_t max_block_channels = 256;

  /// Whether bfloat16 operands go to the CPU's own instructions, two at a time.
  static bool multiplies_pairs(const ConvJob& job);

  explicit DirectForm(const ConvJob& job);
  DirectForm(const ConvJob& job, const Tiling& tiles);

  [[nodiscard]] int64_t tile_count() const { return tiles_.count(); }
  [[nodiscard]] static int64_t workspace_floats() { return 0; }

  void run(Array weight, float* workspace, const Epilogue& epilogue, const Context& context) const;
  /// Sums some outputs of one tile, on the calling thread.
  void sum(int64_t tile_index, Range outputs, Array weight, const Epilogue& epilogue) const;

 private:
  class Task;

  ConvJob job_;
  Tiling tiles_;
  Partition blocks_;
  Partition tap_chunks_;
  Stager stager_;
  bool has_pairs_;
  Partition channel_chunks_;
};

}  // namespace atrous::cpu
