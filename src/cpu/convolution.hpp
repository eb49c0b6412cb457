#pragma once

#include <array>
#include <functional>
#include <optional>

#include "atrous/context.hpp"
#include "cpu/filters.hpp"
#include "cpu/paired_form.hpp"
#include "cpu/staging.hpp"

namespace atrous::cpu {

/// The main loop of the forward pass and of the input gradient. A task takes a tile of positions
/// and a block of output channels, whose sums stay in L2 while the input passes in chunks.
/// It takes the paired form where that is faster and accurate, and otherwise the direct one.
class Convolution {
 public:
  struct Epilogue {
    /// Receives the finished sums of one output channel.
    std::function<void(int64_t tile_index, Tile tile, int64_t channel, const float* sums)> finish;
    std::array<Signal, 3> touched;  ///< What `finish` reads or writes, for prefetching.
  };

  static Convolution forward(const Microkernels& micro, const Problem& problem, Signal x,
                             const ChannelNorm* norm);
  /// The same convolution of dy, with the weights flipped and transposed.
  static Convolution input_gradient(const Microkernels& micro, const Problem& problem, Signal dy);

  [[nodiscard]] int64_t tile_count() const { return tiles_.count(); }
  [[nodiscard]] int64_t packed_weight_count() const;

  void run(Array weight, float* packed_weights, const Epilogue& epilogue,
           const Context& context) const;

 private:
  struct Chunk;

  Convolution(const Microkernels& micro, const ConvInput& input, const ConvShape& shape);

  [[nodiscard]] int64_t sum_count() const;
  [[nodiscard]] int64_t direct_weight_count() const;
  [[nodiscard]] int64_t packed_offset(Range channels, int64_t out_channel) const;
  void pack_weights(Array weight, float* packed, const Context& context) const;
  void run_task(int64_t task, const float* packed_weights, const Epilogue& epilogue) const;
  void run_paired_task(const PairedForm& form, int64_t task, const float* packed_weights,
                       const Epilogue& epilogue) const;
  void multiply(Tile tile, Range block, const Chunk& chunk, float* sums,
                Prefetcher prefetcher) const;

  const Microkernels& micro_;
  ConvInput input_;
  ConvShape shape_;
  Partition blocks_;
  Tiling tiles_;
  Partition tap_chunks_;
  Stager stager_;
  Partition channel_chunks_;
  int64_t sums_stride_;
  std::optional<PairedForm> paired_;
};

}  // namespace atrous::cpu
