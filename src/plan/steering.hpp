// Lets tests, benchmarks and the tuner force the GPU kernels' plans, and see which were chosen.
// It holds in all threads, as a backward pass may run on another. Change it only between calls.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "plan/machine.hpp"

namespace atrous::plan {

enum class Planned : std::uint8_t { forward, input_gradient, weight_gradient };

struct Steering {
  /// For each `Planned`, some or all words of a plan's description. The cheapest plan that has them
  /// runs, and a call that has none is refused. Empty leaves the choice free. The forward's words
  /// also hold where the backward pass repeats it for `mid`, with fewer plans to offer.
  std::array<std::string, 3> wanted{};
  int multiprocessors = 0;  ///< 0 is the device's own count.
};

/// Throws for a word that no description could have.
void steer(const Steering& steering);
void stop_steering();
bool is_steering();

struct Decision {
  Request request;
  std::string chosen;  ///< Empty if that kernel was not planned since `steer`.
};

Decision last_decision(Planned kernel);
/// The descriptions of all plans for the last decision's request.
std::vector<std::string> offered_plans(Planned kernel);

/// The machine to plan for, given the real one.
Machine steered(Machine machine);

}  // namespace atrous::plan
