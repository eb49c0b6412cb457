// What an Engine holds: a model, and its weights as the device's kernels take them.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "engine/geometry.hpp"
#include "engine/model.hpp"
#include "engine/remembered.hpp"
#include "engine_kernels.hpp"
#include "graph/runner.hpp"

namespace atrous::engine {

class Frozen {
 public:
  /// With these, tests run Hopper's routes on the CPU.
  struct StandIns {
    const NetworkKernels* network;
    const EngineKernels* engine;
  };

  Frozen(Model model, const Context& context, Allocator allocator,
         std::optional<StandIns> stand_ins = {});

  [[nodiscard]] DataType type() const { return model.description().format.type; }
  /// Throws for a context on another kind of device.
  [[nodiscard]] const EngineKernels& kernels(const Context& context) const;
  [[nodiscard]] const NetworkKernels& network_kernels(const Context& context) const;
  /// Of one of the program's layers.
  [[nodiscard]] const LayerWeights& weights_of(int layer) const { return plain_.of_layers[layer]; }
  /// Null for no bytes.
  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t bytes) const;

  void run(const Engine::Shape& shape, Signal x, MutableSignal y, const Context& context) const;

  /// A plan with no launches and no storage yet.
  [[nodiscard]] graph::Plan plan_part(std::shared_ptr<const graph::Program> part,
                                      const Engine::Shape& shape, graph::Ranges ranges,
                                      const Context& context) const;
  /// The chains' and wide layers' weights, packed for this plan. They are kept for the last few
  /// cuts.
  [[nodiscard]] std::shared_ptr<std::byte> packed_for(const graph::Plan& plan,
                                                      const Context& context) const;
  [[nodiscard]] graph::Runner runner(const graph::Plan& plan, std::span<const Signal> x,
                                     std::span<const MutableSignal> y, graph::Runner::Memory memory,
                                     const Context& context) const;

  const Model model;
  const std::shared_ptr<const graph::Program> program;
  const Geometry geometry;

 private:
  struct PlanKey {
    int64_t batch;
    int64_t length;
    bool allow_tf32;
    Backend backend;
    std::size_t shared_memory_limit;

    bool operator==(const PlanKey&) const = default;
  };
  /// The weights of a program's layers.
  struct Derived {
    std::shared_ptr<std::byte> memory;
    std::vector<LayerWeights> of_layers;
  };
  /// Another queue's work might start before the packing ends, so each packs for itself.
  struct PackingKey {
    std::uint64_t queue;
    const Derived* weights;
    std::vector<std::pair<int, chain::WeightLayout>> layers;
    std::vector<int> tile_columns;  ///< Of the wide kernel's jobs.

    bool operator==(const PackingKey&) const = default;
  };

  [[nodiscard]] Derived derive(const graph::Program& layers, const Context& context) const;
  [[nodiscard]] const Derived& derived_for(const graph::Plan& plan) const;

  Device device_;
  Allocator allocator_;
  std::optional<StandIns> stand_ins_;
  std::shared_ptr<std::byte> uploaded_;
  std::vector<LayerWeights> of_nodes_;
  Derived plain_;
  Derived wide_;
  Derived chained_;
  mutable Remembered<PlanKey, const graph::Plan, 8> plans_;
  mutable Remembered<PackingKey, std::byte, 8> packings_;
};

}  // namespace atrous::engine
