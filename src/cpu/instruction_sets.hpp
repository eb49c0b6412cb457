#pragma once

#include "atrous/context.hpp"
#include "cpu/microkernels.hpp"

namespace atrous::cpu {

/// Null if this machine cannot run `backend`.
const Microkernels* find_microkernels(Backend backend);

}  // namespace atrous::cpu
