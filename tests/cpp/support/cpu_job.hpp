#pragma once

#include "cpu/conv_job.hpp"
#include "cpu/instruction_sets.hpp"
#include "support/block.hpp"

namespace atrous::test {

/// The block's forward convolution, without its norm.
inline cpu::ConvJob job_of(Block& block, Backend backend) {
  return cpu::forward_job(*cpu::find_microkernels(backend), block.problem,
                          cpu::plain_source(block.problem), block.x.signal(), nullptr);
}

}  // namespace atrous::test
