#include "engine/frozen.hpp"

#include <cstdint>

#include "graph/refuse.hpp"
#include "graph/weights.hpp"
#include "pass_kernels.hpp"

namespace atrous::engine {

using graph::refuse;

Frozen::Frozen(Model host_model, const Context& context, Allocator allocator,
               std::optional<StandIns> stand_ins)
    : model(std::move(host_model)),
      program(graph::compile(model.description().graph)),
      geometry(program->graph),
      device_(context.device),
      allocator_(std::move(allocator)),
      stand_ins_(stand_ins) {
  static_cast<void>(selected_backend(context));
  if (!allocator_ && device_ != Device::cpu) refuse("an engine on a GPU needs an allocator");
  if (!allocator_) allocator_ = allocate_on_host;

  const void* weights = model.memory().data();
  if (device_ != Device::cpu && !model.memory().empty()) {
    uploaded_ = allocate(model.memory().size());
    kernels(context).upload(model.memory(), uploaded_.get(), context);
    weights = uploaded_.get();
  }
  of_nodes_ = model.sets_in(weights, program->parameters.size());
  plain_ = derive(*program, context);
  if (device_ == Device::cpu && !stand_ins_) return;
  if (program->wide) wide_ = derive(*program->wide, context);
  if (program->chained) chained_ = derive(*program->chained, context);
}

Frozen::Derived Frozen::derive(const graph::Program& layers, const Context& context) const {
  std::shared_ptr<std::byte> memory = allocate(graph::derived_bytes(layers, type()));
  graph::ProgramWeights weights(layers, of_nodes_, type(), memory.get());
  if (!weights.derivations.empty())
    pass_kernels(selected_backend(context)).derive(weights.derivations, context);
  return {std::move(memory), std::move(weights.of_layers)};
}

const Frozen::Derived& Frozen::derived_for(const graph::Plan& plan) const {
  if (plan.program == program->chained) return chained_;
  return plan.program == program->wide ? wide_ : plain_;
}

const EngineKernels& Frozen::kernels(const Context& context) const {
  if (context.device != device_) refuse("the engine is on another kind of device than the context");
  return stand_ins_ ? *stand_ins_->engine : engine_kernels(selected_backend(context));
}

const NetworkKernels& Frozen::network_kernels(const Context& context) const {
  return stand_ins_ ? *stand_ins_->network : atrous::network_kernels(selected_backend(context));
}

std::shared_ptr<std::byte> Frozen::allocate(std::size_t bytes) const {
  if (bytes == 0) return nullptr;
  auto memory = std::static_pointer_cast<std::byte>(allocator_(bytes));
  if (!memory) refuse("the allocator has no ", bytes, " bytes");
  if (reinterpret_cast<std::uintptr_t>(memory.get()) % workspace_alignment != 0) {
    refuse("the allocator's memory must be aligned to ", workspace_alignment, " bytes");
  }
  return memory;
}

void Frozen::run(const Engine::Shape& shape, Signal x, MutableSignal y,
                 const Context& context) const {
  static_cast<void>(kernels(context));
  const Backend backend = selected_backend(context);
  const PlanKey key{shape.batch, shape.length, shape.allow_tf32, backend,
                    context.shared_memory_limit};
  const std::shared_ptr<const graph::Plan> plan = plans_.find_or(key, [&] {
    const NetworkShape whole{shape.batch, {shape.length}, type(), shape.allow_tf32};
    return std::make_shared<graph::Plan>(program, whole, context, network_kernels(context));
  });
  if (shape.batch == 0) return;
  if (x.data == nullptr || y.data == nullptr || x.data == y.data) {
    refuse("x and y must both be given, and must not overlap");
  }
  const auto packed = packed_for(*plan, context);
  const auto memory = allocate(plan->arena_bytes + plan->scratch_bytes);
  runner(*plan, {&x, 1}, {&y, 1}, {memory.get(), packed.get(), memory.get() + plan->arena_bytes},
         context)
      .run_all();
}

graph::Plan Frozen::plan_part(std::shared_ptr<const graph::Program> part,
                              const Engine::Shape& shape, graph::Ranges ranges,
                              const Context& context) const {
  return {std::move(part),
          {shape.batch, {shape.length}, type(), shape.allow_tf32},
          std::move(ranges),
          context,
          network_kernels(context)};
}

std::shared_ptr<std::byte> Frozen::packed_for(const graph::Plan& plan,
                                              const Context& context) const {
  if (plan.packed_bytes == 0) return nullptr;
  const auto pack = [&] {
    auto packed = allocate(plan.packed_bytes);
    runner(plan, {}, {}, {.packed = packed.get()}, context).pack();
    return packed;
  };
  // A CUDA graph may outlive what is kept here, so it packs for itself.
  const std::optional<std::uint64_t> queue = kernels(context).queue_of(context);
  if (!queue) return pack();

  PackingKey key{*queue, &derived_for(plan), {}, {}};
  key.layers.reserve(plan.program->layers.size());
  for (const graph::Launch& launch : plan.launches) {
    for (int i = 0; launch.chain && i < launch.count; ++i) {
      key.layers.emplace_back(plan.program->operations[launch.first + i].layer.value_or(0),
                              launch.chain->job.details[i].layout);
    }
    if (!launch.wide) continue;
    for (const wide::Job& job : launch.wide->jobs) key.tile_columns.push_back(job.tile_columns);
  }
  return packings_.find_or(std::move(key), pack);
}

graph::Runner Frozen::runner(const graph::Plan& plan, std::span<const Signal> x,
                             std::span<const MutableSignal> y, graph::Runner::Memory memory,
                             const Context& context) const {
  const auto route = [&small = kernels(context)](const Problem& problem, const ForwardArgs& args,
                                                 const Context& own) {
    return small.run_small_layer(problem, args, own);
  };
  return {plan, {x, of_nodes_, y}, derived_for(plan).of_layers, memory, context, route};
}

}  // namespace atrous::engine
