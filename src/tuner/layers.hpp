// The layers that the tuner times: those of the benchmark, and then as many random ones as fit.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <random>

#include "atrous/context.hpp"
#include "plan/machine.hpp"

namespace atrous::tuner {

struct Layer {
  Problem problem;
  plan::Addend residual = plan::Addend::input;
  Backend backend = Backend::automatic;
};

/// Batch, channels, length, kernel size and dilation.
using Sizes = std::array<std::int64_t, 5>;

inline constexpr auto common_sizes = std::to_array<Sizes>({
    {16, 64, 1024, 3, 2},
    {64, 64, 16384, 3, 4},
    {32, 128, 8192, 3, 8},
    {32, 256, 4096, 3, 16},
    {32, 32, 15000, 11, 4},
    {32, 32, 15000, 21, 10},
    {32, 32, 15000, 41, 25},
    {8, 64, 65536, 7, 3},
    {8, 128, 32768, 11, 5},
    {64, 64, 2114, 3, 256},
    {64, 512, 2114, 3, 64},
    {24, 96, 10001, 5, 3},
    {8, 128, 32768, 3, 512},
    {6, 160, 17001, 9, 1500},
});
inline constexpr int common_layers = 2 * common_sizes.size();

/// Random layers in every fourth place are left out of a first fit, to judge it by.
constexpr bool is_held_out(int layer) { return layer >= common_layers && layer % 4 == 3; }

inline Problem residual_block(const Sizes& sizes, DataType type) {
  const auto [batch, channels, length, kernel_size, dilation] = sizes;
  const std::int64_t span = (kernel_size - 1) * dilation;
  return {.batch = batch,
          .in_channels = channels,
          .out_channels = channels,
          .length = length,
          .kernel_size = kernel_size,
          .dilation = dilation,
          .pad_left = span / 2,
          .pad_right = span - span / 2,
          .type = type,
          .norm = Norm::running,
          .pre = Activation::relu()};
}

inline Layer random_layer(int seed) {
  std::mt19937 random(seed);
  const auto one_in = [&](unsigned count) { return random() % count == 0; };
  const auto log_uniform = [&](double least, double most) {
    return std::llround(least * std::pow(most / least, static_cast<double>(random()) * 0x1p-32));
  };
  const auto draw_channels = [&]() -> std::int64_t {
    const std::int64_t multiple = one_in(6) ? 1 : one_in(3) ? 8 : 32;
    return (log_uniform(12, 640) + multiple - 1) / multiple * multiple;
  };
  const std::int64_t channels = draw_channels();
  const std::int64_t out_channels = one_in(4) ? draw_channels() : channels;
  const std::int64_t widest = std::max(channels, out_channels);
  const std::int64_t taps = one_in(8) ? 1 : log_uniform(2, widest > 128 ? 12 : 50);
  const std::int64_t length = log_uniform(300, 40000) & (one_in(2) ? -1 : -8);
  const std::int64_t dilation =
      std::min<std::int64_t>(log_uniform(1, one_in(4) ? 2000 : 32), length / taps);
  const std::int64_t batch = std::max<std::int64_t>(1, log_uniform(3e5, 4e7) / (widest * length));

  Layer layer{residual_block({batch, channels, length, taps, dilation},
                             one_in(2) ? DataType::f32 : DataType::bf16)};
  layer.problem.out_channels = out_channels;
  if (one_in(4)) layer.problem.norm = Norm::none;
  if (one_in(10)) layer.problem.allow_tf32 = false;
  if (one_in(8)) layer.backend = Backend::cuda_mma;
  if (one_in(2) || layer.problem.out_channels != channels)
    layer.residual = one_in(2) ? plan::Addend::none : plan::Addend::other;
  return layer;
}

inline Layer layer_at(int index) {
  if (index >= common_layers) return random_layer(index);
  return {
      residual_block(common_sizes.at(index / 2), index % 2 == 0 ? DataType::f32 : DataType::bf16)};
}

}  // namespace atrous::tuner
