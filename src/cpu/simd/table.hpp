#pragma once

#include "cpu/simd/pair_kernels.hpp"
#include "cpu/simd/patch_kernels.hpp"
#include "cpu/simd/tile_kernels.hpp"

namespace atrous::cpu::ATROUS_ISA {

static_assert(lanes <= max_lanes);

inline constexpr Microkernels table{
    .conv_tile_channels = conv_tile_channels,
    .conv_tile_positions = conv_tile_vectors * lanes,
    .weight_tile_steps = weight_tile_steps,
    .panel_channels = panel_channels,
    .conv_tile = conv_tile<>,
    .weight_tile = weight_tile<>,
    .transpose = transpose,
    .sum = sum,
    .stage = stage,
    .finish_forward = finish_forward,
    .finish_gradient = finish_gradient,
    .add_magnitudes = add_magnitudes,
    .split_pairs = split_pairs,
    .merge_pairs = merge_pairs<>,
    .moments = moments,
    .activation_gradient = activation_gradient,
    .statistics_gradient = statistics_gradient,
    .spin = spin,
};

}  // namespace atrous::cpu::ATROUS_ISA
