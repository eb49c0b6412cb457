// A product with a mask, and the steps around it that one job runs with it.
#pragma once

#include "training/program.hpp"

namespace atrous::training {

/// post(gain * mask * mid(x) + addend), for leaky ReLUs.
struct DropoutSteps {
  explicit DropoutSteps(const Operation& operation);

  Activation mid{};
  View mask{};
  float gain = 1;
  std::optional<View> addend{};
  Activation post{};
};

/// Gives each dropout a pass of two steps or more. `masks` has an entry for each input.
void fuse_dropouts(Program& program, const std::vector<bool>& masks);

}  // namespace atrous::training
