// A layer's forward pass that keeps the signs at its last two activations.
#pragma once

#include <cstdint>

#include "kernels.hpp"
#include "training/jobs/segment.hpp"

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

/// The arguments are already validated, and the batch is not empty.
void forward_with_signs(const Kernels& kernels, Problem problem, ForwardArgs args, LayerSigns signs,
                        const Context& context);

}  // namespace atrous::training
