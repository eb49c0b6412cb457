// The GPU kernels' tiling and shared-memory arithmetic, which needs no GPU.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <limits>
#include <random>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "atrous/context.hpp"
#include "plan/conv_choices.hpp"
#include "plan/planner.hpp"

namespace atrous::plan {
namespace {

constexpr Machine hopper{.wgmma = true, .multiprocessors = 132, .shared_bytes = 227 * 1024};
constexpr Machine ampere{.wgmma = false, .multiprocessors = 108, .shared_bytes = 163 * 1024};
constexpr Machine rtx{.wgmma = false, .multiprocessors = 46, .shared_bytes = 99 * 1024};
constexpr std::array machines{hopper, ampere, rtx};

std::vector<ConvShape> random_shapes() {
  std::mt19937 random(7);
  const auto up_to_power = [&](unsigned bits) {
    const auto limit = std::uint32_t{1} << random() % (bits + 1);
    return static_cast<std::int64_t>(1 + random() % limit);
  };
  std::vector<ConvShape> shapes;
  while (shapes.size() < 600) {
    Problem problem{.batch = up_to_power(7),
                    .in_channels = up_to_power(11),
                    .out_channels = up_to_power(11),
                    .length = up_to_power(20),
                    .kernel_size = up_to_power(7),
                    .dilation = up_to_power(13),
                    .type = random() % 2 == 0 ? DataType::f32 : DataType::bf16,
                    .allow_tf32 = random() % 4 != 0};
    problem.pad_left = (problem.kernel_size - 1) * problem.dilation;
    shapes.push_back(forward_shape(problem));
    shapes.back().addend = static_cast<Addend>(random() % 3);
    shapes.back().has_known_range = random() % 4 != 0;
    shapes.back().has_plain_weights = problem.in_channels * problem.kernel_size % 8 == 0;
    shapes.push_back(input_gradient_shape(problem));
  }
  return shapes;
}

TEST(Divisor, AgreesWithDivision) {
  constexpr int most = std::numeric_limits<int>::max();
  for (const int divisor : {1, 2, 3, 7, 41, 132, 4096, 4099, 65537, most / 2, most}) {
    for (const int dividend : {0, 1, divisor - 1, divisor, most / divisor * divisor - 1, most}) {
      const auto [quotient, remainder] = Divisor(divisor).divide(dividend);
      EXPECT_EQ(quotient, dividend / divisor) << dividend << " / " << divisor;
      EXPECT_EQ(remainder, dividend % divisor) << dividend << " % " << divisor;
    }
  }
}

TEST(Layout, RawChunksOfEightChannelsCoverAllBanks) {
  for (int pitch = chunk_bytes; pitch <= 2 * line_bytes; pitch += chunk_bytes) {
    for (int chunk = 0; chunk < 2 * line_chunks; ++chunk) {
      std::set<int> banks;
      for (int channel = 0; channel < 8; ++channel) {
        const int phase = channel * pitch % line_bytes / chunk_bytes;
        banks.insert(raw_offset(8, swizzle_shift(pitch), channel, chunk + phase) % line_bytes);
      }
      EXPECT_EQ(banks.size(), 8U) << "pitch " << pitch << ", chunk " << chunk;
    }
  }
}

TEST(Layout, APlaneHoldsItsRowsAtAnyAlignment) {
  for (const auto& [element_bytes, operand_bytes] : {std::pair{2, 2}, {4, 4}, {4, 2}}) {
    const int channels = chunk_bytes / operand_bytes;
    for (int rows = 1; rows < 300; ++rows) {
      const int room = plane_bytes(element_bytes, operand_bytes, rows) - plane_lead_bytes;
      const int last_chunk = (line_bytes + (rows - 1) * element_bytes - 1) / chunk_bytes;
      EXPECT_LT(raw_offset(channels, 0, channels - 1, last_chunk), room);
      EXPECT_LE(ceil_div(rows + chunk_bytes / element_bytes - 1, block_rows) * block_bytes, room);
    }
  }
}

TEST(Layout, PlanesHoldEachChannelOnce) {
  for (int pitch = 2; pitch <= chunk_bytes; pitch += 2) {
    for (int channels = 1; channels < 200; ++channels) {
      const PlaneOrder order(2, channels, pitch);
      std::set<int> held;
      for (int place = 0; place < channels; ++place) held.insert(order.channel_at(place));
      EXPECT_EQ(held.size(), channels);
      EXPECT_EQ(*held.rbegin(), channels - 1);
      EXPECT_EQ(order.channel_at(channels), channels);
    }
  }
}

void expect_places_agree(const PlaneOrder& order, int channels) {
  for (int place = 0; place < round_up(channels, 16); ++place) {
    const int channel = order.channel_at(place);
    ASSERT_EQ(order.channels_of(place / 8, 2).at(place % 8), channel);
    ASSERT_EQ(order.place_of(channel), place);
  }
}

TEST(Layout, PlacesCountThroughThePlanes) {
  for (int pitch = 2; pitch <= chunk_bytes; pitch += 2) {
    for (int channels = 1; channels < 200; ++channels) {
      PlaneOrder order(2, channels, pitch);
      expect_places_agree(order, channels);
      order.pair_the_rest(channels);
      expect_places_agree(order, channels);
    }
  }
}

TEST(Layout, FurtherPlanesOfOddRowsHoldEquallyAlignedPairs) {
  constexpr int pitch = 2 * 10001;
  PlaneOrder order(2, 115, pitch);
  order.pair_the_rest(115);
  for (int place = 0; place < 112; place += 2)
    EXPECT_EQ((order.channel_at(place + 1) - order.channel_at(place)) * pitch % chunk_bytes, 0);
}

TEST(Layout, WholeBlocksOfPlanesHoldEquallyAlignedRows) {
  for (int pitch = 2; pitch <= chunk_bytes; pitch += 2) {
    const PlaneOrder order(2, 64, pitch);
    for (int plane = 0; plane < 8; ++plane) {
      EXPECT_EQ(order.channels_of(plane, 2).step * pitch % chunk_bytes, 0) << "pitch " << pitch;
    }
  }
}

TEST(ConvPlan, FoldedStepsReadEachTapOnceAndShareOnlyTapOne) {
  for (int taps = 2; taps < 44; ++taps) {
    std::vector<int> reads(taps);
    for (int step = 0; step < ceil_div(taps, 2); ++step) {
      ++reads.at(first_tap(step, taps, true));
      ++reads.at(first_tap(step, taps, true) + 1);
    }
    std::vector<int> expected(taps, 1);
    expected[1] += taps % 2;
    EXPECT_EQ(reads, expected);
  }
}

void expect_windows_reach_every_tap(const ConvShape& shape, const ConvPlan& plan) {
  const int last_column = plan.tile_length - plan.worker_length + plan.columns;
  for (int step = 0; step < plan.steps; ++step) {
    const int first_step = step / plan.steps_per_stage * plan.steps_per_stage;
    const int taps =
        first_tap(step, shape.taps, plan.folded) - first_tap(first_step, shape.taps, plan.folded);
    EXPECT_LE(last_column + taps * shape.dilation, plan.window_rows);
  }
}

void expect_sound(const ConvShape& shape, const Machine& machine, const ConvPlan& plan) {
  EXPECT_LE(plan.shared_bytes, machine.shared_bytes);
  EXPECT_LE(producer_teams(plan.slots), plan.slots);
  EXPECT_EQ(plan.slot_bytes % line_bytes, 0);
  EXPECT_GE(plan.length_tiles * plan.tile_length, shape.out_length);
  EXPECT_GE(plan.channel_tiles * plan.tile_channels, shape.out_channels);
  const int overlap = plan.overlaps ? chunk_bytes / shape.element_bytes - 1 : 0;
  EXPECT_LE(plan.worker_length + overlap + (plan.folded ? shape.dilation : 0), plan.columns);
  EXPECT_LE(plan.blocks, machine.multiprocessors);
  EXPECT_GE(std::int64_t{plan.blocks} * plan.block_tiles, plan.tiles);
  EXPECT_LE(packed_chunks(shape, plan), max_packed_chunks(shape, plan.operand_bytes));
  EXPECT_TRUE(!plan.resident || plan.channel_tiles == 1);
  EXPECT_TRUE(!plan.stashes || plan.turns >= 2 * plan.pieces) << "a turn for each slice";
  expect_windows_reach_every_tap(shape, plan);
}

void expect_each_channel_in_one_row(const ConvShape& shape, const ConvPlan& plan) {
  EXPECT_LE(plan.warp_channels, warp_rows(plan));
  std::set<int> channels;
  for (int warp = 0; warp < plan.channel_tiles * stacked_warps(plan); ++warp) {
    const RowChannels own = channels_of_warp(warp, plan.warp_channels, plan.channel_step);
    for (int row = 0; row < plan.warp_channels; ++row)
      EXPECT_TRUE(channels.insert(own.at(row)).second);
    EXPECT_EQ(own.first / plan.tile_channels, warp / stacked_warps(plan));
  }
  EXPECT_EQ(*channels.rbegin() + 1, channels.size());
  EXPECT_GE(channels.size(), shape.out_channels);
}

TEST(ConvPlan, WarpsShareOutTheChannels) {
  for (const ConvShape& shape : random_shapes()) {
    for (const Machine& machine : machines)
      expect_each_channel_in_one_row(shape, plan_conv(shape, machine));
  }
}

TEST(ConvPlan, ACompactPlanFallsBackOnTheSameTiles) {
  int compact_plans = 0;
  for (const ConvShape& shape : random_shapes()) {
    for_each_conv_plan(shape, hopper, [&](const ConvPlan& plan) {
      if (!plan.compact) return;
      ++compact_plans;
      const ConvPlan native = native_plan(shape, hopper, plan);
      expect_sound(shape, hopper, plan);
      expect_sound(shape, hopper, native);
      EXPECT_GE(native.slots, 2);
      EXPECT_EQ(std::tuple(native.tile_length, native.tile_channels, native.blocks, native.in_runs,
                           native.compact, native.resident),
                std::tuple(plan.tile_length, plan.tile_channels, plan.blocks, plan.in_runs, false,
                           false));
    });
  }
  EXPECT_GT(compact_plans, 100);
}

/// Batch, channels, length, taps and dilation, with equal padding.
ConvShape layer_shape(const std::array<std::int64_t, 5>& sizes, DataType type = DataType::f32) {
  const auto& [batch, channels, length, taps, dilation] = sizes;
  const std::int64_t padding = (taps - 1) * dilation / 2;
  ConvShape shape = forward_shape({.batch = batch,
                                   .in_channels = channels,
                                   .out_channels = channels,
                                   .length = length,
                                   .kernel_size = taps,
                                   .dilation = dilation,
                                   .pad_left = padding,
                                   .pad_right = padding,
                                   .type = type});
  shape.has_known_range = true;
  return shape;
}

// tests/python/test_value_ranges.py counts on these to reach the compact kernels.
TEST(ConvPlan, LargeFloatLayersWithANormAreCompact) {
  for (ConvShape shape : {layer_shape({3, 256, 4096, 3, 16}), layer_shape({4, 96, 6001, 9, 3}),
                          layer_shape({8, 32, 6000, 41, 5}), layer_shape({2, 203, 5003, 7, 2})}) {
    EXPECT_TRUE(plan_conv(shape, hopper).compact) << shape.in_channels << " channels";
    EXPECT_FALSE(plan_conv(shape, ampere).compact);
    shape.has_known_range = false;
    EXPECT_FALSE(plan_conv(shape, hopper).compact);
  }
  ConvShape folded = layer_shape({8, 32, 6000, 41, 5});
  folded.addend = Addend::other;
  EXPECT_TRUE(plan_conv(folded, hopper).compact);
  const ConvPlan long_halo = plan_conv(layer_shape({10, 32, 15000, 41, 25}), hopper);
  EXPECT_TRUE(long_halo.slides && long_halo.block_tiles > 1);
}

void expect_workers_overlap(std::int64_t channels, std::int64_t length, DataType type) {
  SCOPED_TRACE(testing::Message() << channels << " x " << length);
  ConvShape shape = layer_shape({8, channels, length, 5, 3}, type);
  shape.addend = Addend::input;
  shape.follows_statistics = true;
  const ConvPlan plan = plan_conv(shape, hopper);
  EXPECT_TRUE(plan.overlaps);
  EXPECT_EQ(plan.worker_length, 184);
}

// tests/python/test_sweep.py counts on this.
TEST(ConvPlan, WorkersOverlapOnRaggedRows) {
  for (const DataType type : {DataType::f32, DataType::bf16}) {
    for (const std::int64_t length : {2761, 2762, 2763, 2766, 2767, 2769, 2889, 2891}) {
      for (const std::int64_t channels : {96, 112}) expect_workers_overlap(channels, length, type);
    }
  }
}

// tests/python/test_sweep.py counts on this.
TEST(ConvPlan, BlocksPackSmallWeightsThemselves) {
  for (const auto& [channels, taps] :
       {std::pair{8, 3}, {12, 2}, {20, 6}, {24, 7}, {32, 11}, {40, 3}, {48, 3}, {64, 3}, {80, 1}}) {
    for (const bool is_plain : {false, true}) {
      ConvShape shape = layer_shape({2, channels, 301, taps, 3}, DataType::bf16);
      shape.addend = Addend::input;
      shape.has_plain_weights = is_plain;
      const ConvPlan plan = plan_conv(shape, hopper);
      EXPECT_TRUE(plan.self_prepared && plan.transposes_weights) << channels << " x " << taps;
    }
  }
}

// tests/python/test_swapped_tiles.py counts on this.
TEST(ConvPlan, ChannelsThatFillThreeQuartersOfATileCanBeSwapped) {
  const std::vector<std::array<int, 6>> layers{
      {7, 96, 96, 10001, 5, 3},  {24, 96, 96, 10001, 5, 3}, {5, 96, 96, 15000, 5, 3},
      {130, 96, 96, 190, 5, 3},  {8, 90, 90, 6002, 11, 3},  {8, 136, 136, 4346, 5, 3},
      {8, 136, 136, 1346, 5, 3}, {8, 136, 136, 1352, 5, 3}, {4, 264, 264, 7307, 5, 8},
      {16, 16, 96, 5003, 21, 1}, {8, 300, 96, 6000, 1, 1},  {8, 300, 65, 6000, 2, 7}};
  for (const auto& [batch, channels, out_channels, length, taps, dilation] : layers) {
    ConvShape shape = layer_shape({batch, channels, length, taps, dilation}, DataType::bf16);
    shape.out_channels = out_channels;
    bool can_swap = false;
    for_each_conv_plan(shape, hopper, [&](const ConvPlan& plan) { can_swap |= plan.swapped; });
    EXPECT_TRUE(can_swap) << channels << " x " << length;
  }
}

void expect_one_buffer_of_rows(const ConvShape& shape, const ConvPlan& plan) {
  EXPECT_EQ(warp_rows(plan), swapped_warp_rows);
  EXPECT_EQ(plan.buffer_bytes, swapped_warp_rows * piece_pitch(shape.element_bytes, plan.columns));
}

TEST(ConvPlan, SwappedPlansAreWhatTheirKernelAssumes) {
  int swapped_plans = 0;
  for (const ConvShape& shape : random_shapes()) {
    for_each_conv_plan(shape, hopper, [&](const ConvPlan& plan) {
      if (!plan.swapped) return;
      ++swapped_plans;
      expect_sound(shape, hopper, plan);
      expect_each_channel_in_one_row(shape, plan);
      expect_one_buffer_of_rows(shape, plan);
      EXPECT_TRUE(plan.transposes_weights && plan.step_groups == 1 && !plan.self_prepared);
    });
  }
  EXPECT_GT(swapped_plans, 10);
}

TEST(ConvPlan, FarTapsGetAStageEach) {
  const ConvPlan plan = plan_conv(layer_shape({8, 128, 32768, 3, 512}, DataType::bf16), hopper);
  EXPECT_EQ(plan.steps_per_stage, 1);
}

void expect_parts_fit(const ConvShape& shape, const ConvPlan& plan) {
  bool has_kept_rows = false;
  for (int row = 0; row < plan.window_rows; row = end_of_part(plan, row)) {
    const int rows = end_of_part(plan, row) - row;
    ASSERT_GT(rows, 0);
    EXPECT_EQ(row * chunk_bytes % line_bytes, 0);
    EXPECT_LE(row * chunk_bytes + plane_bytes(4, 2, rows), plan.plane_bytes);
    EXPECT_TRUE(row == 0 || row - 7 >= shape.pad_left) << "the rows before it are rewritten";
    has_kept_rows |= row == plan.kept_rows;
  }
  EXPECT_TRUE(has_kept_rows);
}

TEST(ConvPlan, ASlidingPlaneHoldsEachOfItsParts) {
  int sliding_plans = 0;
  for (const std::int64_t taps : {3, 11, 41}) {
    for (std::int64_t dilation = 1; dilation < 600; dilation += 1 + dilation / 4) {
      for (const std::int64_t channels : {24, 64, 100}) {
        const ConvShape shape = layer_shape({9, channels, 7001, taps, dilation});
        for_each_conv_plan(shape, hopper, [&](const ConvPlan& plan) {
          if (!plan.slides) return;
          ++sliding_plans;
          expect_sound(shape, hopper, plan);
          expect_parts_fit(shape, plan);
          EXPECT_EQ(plan.slots, plan.depth_steps * plan.step_groups);
          EXPECT_LE(plan.kept_rows + plan.tile_length, plan.window_rows);
        });
      }
    }
  }
  EXPECT_GT(sliding_plans, 50);
}

TEST(ConvPlan, EveryShapeHasOneThatFitsAndCovers) {
  for (const ConvShape& shape : random_shapes()) {
    for (const Machine& machine : machines) expect_sound(shape, machine, plan_conv(shape, machine));
  }
}

void expect_sound(const ConvShape& shape, const Machine& machine, const WeightGradientPlan& plan) {
  EXPECT_LE(plan.shared_bytes, machine.shared_bytes);
  EXPECT_LE(plan.patch_taps * plan.patch_groups, plan.tile.fragments * consumer_warps);
  EXPECT_GE(plan.tap_patches * plan.patch_taps, shape.taps);
  EXPECT_GE(plan.group_patches * plan.patch_groups * fragment_channels, shape.in_channels);
  EXPECT_GE(plan.padded_columns, shape.out_channels);
  EXPECT_GE(plan.length_stages * plan.stage_length, shape.out_length);
  EXPECT_GE(plan.rounds * plan.round_batch, shape.batch);
}

TEST(WeightGradientPlan, EveryShapeHasOneThatFitsAndCovers) {
  for (const ConvShape& shape : random_shapes()) {
    for (const Machine& machine : machines) {
      for (const bool has_rider : {false, true}) {
        expect_sound(shape, machine, plan_weight_gradient(shape, machine, has_rider));
      }
    }
  }
}

// tests/python/test_sweep.py counts on these to reach the prestaging kernel.
TEST(WeightGradientPlan, WideLayersWithLongHalosArePrestaged) {
  for (const DataType type : {DataType::f32, DataType::bf16}) {
    for (const std::int64_t batch : {1, 5}) {
      const ConvShape shape = forward_shape({.batch = batch,
                                             .in_channels = 392,
                                             .out_channels = 392,
                                             .length = 2001,
                                             .kernel_size = 3,
                                             .dilation = 300,
                                             .pad_left = 600,
                                             .type = type});
      EXPECT_TRUE(plan_weight_gradient(shape, hopper, true).prestaged);
    }
  }
}

TEST(Plans, TooLittleSharedMemoryIsAnError) {
  constexpr Machine tiny{.wgmma = false, .multiprocessors = 8, .shared_bytes = 4096};
  const ConvShape shape =
      forward_shape({.batch = 1, .in_channels = 64, .out_channels = 64, .length = 100});
  EXPECT_THROW(plan_conv(shape, tiny), Error);
  EXPECT_THROW(plan_weight_gradient(shape, tiny, false), Error);
}

}  // namespace
}  // namespace atrous::plan
