// A layer's forward pass that keeps the signs at its last two activations.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels.hpp"
#include "training/jobs.hpp"

namespace atrous::training {

/// Null for signs that are not wanted.
struct LayerSigns {
  std::uint8_t* mid = nullptr;
  std::uint8_t* post = nullptr;
  MutableSignal mid_input{};  ///< The values themselves.
};

constexpr Extent output_extent(const Problem& problem) {
  return {problem.batch, problem.out_channels, problem.output_length(), problem.type};
}

/// Leaves in `problem` and `args` what the layer kernel does, and returns the job that follows it.
/// The arguments are already validated, and the batch is not empty.
std::optional<Rectify> split_off_signs(Problem& problem, ForwardArgs& args, LayerSigns signs);

}  // namespace atrous::training
