#pragma once

#include "cpu/simd/dot_kernel.hpp"
#include "cpu/simd/fourier_kernels.hpp"
#include "cpu/simd/patch_kernels.hpp"
#include "cpu/simd/spectral_kernels.hpp"
#include "cpu/simd/tile_kernels.hpp"

namespace atrous::cpu::ATROUS_ISA {

static_assert(lanes <= max_lanes);

inline constexpr Microkernels table{
    .lanes = lanes,
    .conv_tile_channels = conv_tile_channels,
    .conv_tile_positions = conv_tile_vectors * lanes,
    .dot_tile_channels = dot_tile_channels,
    .spectral_tile_segments = spectral_tile_segments,
    .spectral_tile_groups = spectral_tile_groups,
    .weight_tile_steps = weight_tile_steps,
    .panel_channels = panel_channels,
    .conv_tile = conv_tile<FloatWords>,
    .dot_tile = dot_tile,
    .weight_tile = weight_tile<FloatWords>,
    .bf16 = nullptr,
    .transpose = transpose,
    .sum = sum,
    .stage = stage,
    .finish_forward = finish_forward,
    .finish_gradient = finish_gradient,
    .transform_input = transform_input,
    .transform_filter = transform_filter,
    .transform_back = transform_back,
    .spectral_tile = spectral_tile<1, input_parts * lanes>,
    .spectral_gradient_tile = spectral_tile<input_parts * lanes, 1>,
    .add_magnitudes = add_magnitudes,
    .extremes = extremes,
    .moments = moments,
    .activation_gradient = activation_gradient,
    .statistics_gradient = statistics_gradient,
    .spin = spin,
};

}  // namespace atrous::cpu::ATROUS_ISA
