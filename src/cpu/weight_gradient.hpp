#pragma once

#include "cpu/conv_job.hpp"
#include "plan/workspace.hpp"

namespace atrous::cpu {

/// dweight and dbias. A task sums one block of the weights over one share of the tiles, and the
/// shares are then added in order. dy is transposed into panels, so that vectors run along the
/// output channels and a tap is only the offset of a scalar.
class WeightGradient {
 public:
  /// `dy` is the gradient of the job's result. Both targets are optional, and a transposed job can
  /// have only `dbias`.
  WeightGradient(const ConvJob& job, const ConvInput& dy, MutableArray dweight, MutableArray dbias,
                 WorkspaceCarver& carver);

  void run(const Context& context) const;

 private:
  struct Block {
    int64_t index;
    Range outputs;
    Range channels;
    Range taps;
  };

  [[nodiscard]] int64_t block_count() const;
  [[nodiscard]] Block block_at(int64_t index) const;
  [[nodiscard]] float* weight_sums(int64_t share, const Block& block) const;
  void sum_share(int64_t share, const Block& block) const;
  void stage_dy(Tile tile, Range outputs, float* rows, double* bias_sums) const;
  void make_panel(int64_t positions, int64_t outputs, float* rows, float* panel) const;
  void add_shares(const Block& block, int64_t panel) const;
  void write_weights(const Block& block, int64_t panel, const float* totals, float* rows) const;
  void write_bias() const;

  const Microkernels& micro_;
  const ConvJob& job_;
  const ConvInput& dy_;
  MutableArray dweight_;
  MutableArray dbias_;
  int64_t outputs_;           // dy's channels.
  const Bf16Kernels* pairs_;  // Null unless bfloat16s are multiplied as they are.
  Tiling tiles_;
  Partition output_blocks_;
  Partition tap_blocks_;
  Partition channel_blocks_;
  Partition shares_;
  Stager stager_;
  int64_t panel_sums_;  // Floats from one panel's sums to the next's.
  int64_t block_sums_;
  float* weight_sums_;  // [share][block][panel][step][output channel], unless there is one share
  double* bias_sums_;   // [share][output channel]
};

}  // namespace atrous::cpu
