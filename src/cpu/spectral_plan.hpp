#pragma once

#include <optional>

#include "cpu/conv_job.hpp"

namespace atrous::cpu {

inline constexpr int64_t max_task_tiles = 32;

/// The positions that a segment of each residue gives together.
inline int64_t hop_of(const ConvInput& input, int64_t length) {
  return length * input.dilation - input.span();
}

/// How the spectral form cuts a job. A segment is `length` inputs, one dilation apart, and gives
/// `length - kernel_size + 1` outputs. A tile holds whole segments of every residue of the
/// dilation.
struct SpectralPlan {
  int64_t length;
  int64_t tile_size;
  int64_t task_tiles;      ///< Several where rows are short.
  int64_t block_channels;  ///< The outputs of a task.
  int64_t round_channels;  ///< The outputs whose filters are transformed at one time.
};

/// The fastest plan, or none if the direct form is faster.
std::optional<SpectralPlan> plan_spectral_form(const ConvJob& job);

/// How the weight gradient's spectral form cuts a job, with segments and tiles as above.
struct SpectralGradientPlan {
  int64_t length;
  int64_t tile_size;
  int64_t share_tiles;
  int64_t block_channels;  ///< These two are whole vectors.
  int64_t block_outputs;
};

std::optional<SpectralGradientPlan> plan_spectral_gradient(const ConvJob& job);

}  // namespace atrous::cpu
