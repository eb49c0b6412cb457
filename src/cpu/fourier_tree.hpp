#pragma once

#include "cpu/microkernels.hpp"

namespace atrous::cpu {

/// The nodes for a transform of any length.
const FourierNode* fourier_tree();

}  // namespace atrous::cpu
