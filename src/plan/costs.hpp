// The cost models' constants, in an H100's clock cycles unless their names say otherwise.
//
// src/tuner rewrites the values, and finds them by their form: one `float name = valueF;` to a
// line. They are fitted to rank plans, so each is only a rough measure of what it names. A share or
// a friction lies between 0 and 1. See `overlapped` for the latter.
#pragma once

#include <algorithm>
#include <cstdint>

namespace atrous::plan {

struct Costs {
  // What mma.sync takes for each column of an instruction, where wgmma takes one cycle.
  float mma_sync_column = 1.68F;

  // The convolution: filling a slot.
  float refill_latency = 1940.F;
  float refill_row = 1.64F;
  float compact_refill_row = 3.58F;
  float refill_weight_byte = 0.00894F;
  float stage_friction = 0.143F;  // Between that and multiplying.

  // The convolution: shared memory's time.
  float staged_row = 0.934F;
  float compact_staged_row = 1.9F;
  float mma_sync_operand_column = 1.26F;
  float result_byte = 0.0217F;
  float stashed_result_byte = 0.0464F;

  // The convolution: a consumer's own time.
  float turn = 264.F;
  float handover_column = 9.05F;  // Starting a column of sums, and moving it to the buffer.
  float folded_handover_column = 5.F;
  float slice = 385.F;  // Finishing one. The next five come on top.
  float slice_ragged_ends = 223.F;
  float slice_overlapped_ends = 58.3F;
  float slice_addend_load = 427.F;
  float slice_addend_stash = 125.F;
  float slice_gradient = 914.F;
  float half_buffer_stall_share = 0.337F;  // Of finishing, during which the ring stands still.
  float consumer_friction = 0.2F;

  // The convolution: device memory. The addend is read again once the block has moved on by some
  // of its ring and of its tile, and the L2 cache may have dropped it by then.
  float memory_bytes_per_cycle = 11.2F;  // Of one multiprocessor.
  float ring_lag_share = 0.386F;
  float tile_lag_share = 0.683F;
  float half_buffer_lag_share = 0.353F;
  float l2_free_lag_bytes = 36600.F;
  float l2_fading_lag_bytes = 84300.F;  // From all hits to all misses.
  float memory_friction = 0.344F;

  // The convolution: once a call.
  float prepare_kernel = 4680.F;
  float compact_prepare_kernel = 9060.F;
  float prepare_after_statistics_share = 0.58F;  // What the statistics do not hide.
  float gathered_weight_byte = 0.0746F;          // A block packs them itself.
  float transposed_weight_byte = 0.0341F;
  float norms_from_statistics = 678.F;  // A block works them out itself.
  float norms_from_buffers = 574.F;
  float first_window_row = 1.22F;    // Staged before anything can be multiplied.
  float last_finishing_share = 1.F;  // What no next tile hides.
  float first_sliding_window = 2010.F;
  float short_tile_share = 0.752F;  // Of a whole tile's time.

  // The weight gradient: a stage.
  float gradient_stage = 622.F;            // A consumer's waits.
  float gradient_staging_passes = 7.01F;   // Over a slot, through shared memory.
  float gradient_operand_latency = 845.F;  // A warp stages one plane or band.
  float gradient_warp_bytes_per_cycle = 8.56F;
  float gradient_block_bytes_per_cycle = 24.8F;
  float prestaged_bytes_per_cycle = 48.7F;
  float wgmma_producer_friction = 0.34F;
  float mma_sync_producer_friction = 1.F;

  // The weight gradient: the rest.
  float gradient_result_column = 32.6F;  // Of a fragment.
  float partial_sum = 0.275F;  // Of a multiprocessor's share, for the kernel that adds them.
  float rider_item_in_stage = 223.F;
  float rider_chunk_after_stages = 696.F;
  float prestage_round = 12300.F;
  float prestaged_chunk = 4.09F;
};

/// Shared memory's bandwidth is known, not fitted.
inline constexpr float shared_cycle_bytes = 128;

constexpr float real(std::int64_t count) { return static_cast<float>(count); }

/// The time of two things that run side by side, and get in each other's way a little.
constexpr float overlapped(float first, float second, float friction) {
  return std::max(first, second) + friction * std::min(first, second);
}

}  // namespace atrous::plan
