#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "atrous/atrous.hpp"
#include "graph/plan.hpp"

namespace atrous::graph {

/// Makes a plan's launches for one call, and checks nothing.
class Runner {
 public:
  /// Of the plan's sizes.
  struct Memory {
    std::byte* arena = nullptr;
    std::byte* packed = nullptr;
    std::byte* scratch = nullptr;
    std::uint16_t* gate_words = nullptr;  ///< Only for a program that has gates.
  };
  /// Returns false to leave a layer to the layer kernel.
  using LayerRoute = std::function<bool(const Problem&, const ForwardArgs&, const Context&)>;
  /// As in ProgramWeights. May be empty.
  using Unmade = std::span<const std::optional<pass::Derivation>>;
  /// Returns whether it launched anything.
  using AfterLaunch = std::function<bool(const Launch&)>;

  Runner(const Plan& plan, const NetworkArgs& args, std::span<const LayerWeights> of_layers,
         Memory memory, const Context& context, LayerRoute route = {}, Unmade unmade = {});

  /// Writes the packed weights of the chains and the wide layers.
  void pack() const;
  /// A whole call, outputs included.
  void run_all() const;
  void run(const AfterLaunch& after = {}) const;
  void run_alone(const Operation& operation) const;

  [[nodiscard]] MutableSignal signal(View view, int64_t first) const {
    return plan_.signal(view, first, args_, memory_.arena);
  }

 private:
  [[nodiscard]] chain::Job job_of(const Launch& launch, const std::byte* packed) const;
  void bind(chain::Pointwise& pointwise, PointwiseSource source) const;
  void run_sample(const Plan& one, int64_t sample) const;
  void run_halves(chain::Job job, bool follows_half) const;

  const Plan& plan_;
  const Program& program_;
  NetworkArgs args_;
  std::span<const LayerWeights> of_layers_;
  Memory memory_;
  Context context_;
  LayerRoute route_;
  Unmade unmade_;
};

}  // namespace atrous::graph
