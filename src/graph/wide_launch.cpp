#include "graph/wide_launch.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "graph/plan.hpp"
#include "graph/wide_program.hpp"
#include "plan/wide_tiling.hpp"

namespace atrous::graph {
namespace {

using Kind = wide::Instruction::Kind;
using StepKind = pass::Step::Kind;

int narrow(int64_t value) { return static_cast<int>(value); }

/// Turns a launch's steps into instructions.
class Assembler {
 public:
  Assembler(const Plan& plan, const Launch& launch, WideLaunch& wide, wide::Job& job)
      : plan_(plan), launch_(launch), wide_(wide), job_(job) {}

  void assemble() {
    const auto operations = plan_.operations_of(launch_);
    const std::vector<int> recalls = find_recalls(operations);
    std::vector<int64_t> origins{0};  // Of each result, among the first one's positions.
    for (int i = 0; i < launch_.count; ++i) {
      const Operation& operation = operations[i];
      if (i > 0) {
        const auto maker = std::ranges::find(operations, operation.x.tensor, &Operation::result);
        origins.push_back(origins[maker - operations.begin()] + operation.x.left);
      }
      origin_ = origins[i];
      needed_ = plan_.ranges.needed(operation.result).moved(origin_);
      if (i == 0) start(operation);
      if (recalls[i] >= 0) emit({Kind::recall});
      for (const Step& step : operation.pass.steps) apply(step);
      if (std::ranges::count(recalls, i) > 0) emit({Kind::keep});
      if (plan_.program->last_readers[operation.result] >= launch_.first + launch_.count) {
        emit({Kind::store, add_transfer({.tensor = operation.result, .channels = job_.channels})});
      }
    }
  }

 private:
  void emit(wide::Instruction instruction) {
    job_.instructions.at(job_.instruction_count++) = instruction;
  }

  std::uint8_t add_transfer(View view, bool is_stretched = false) {
    job_.transfers.at(job_.transfer_count++) = {.origin = narrow(origin_ - view.left),
                                                .first = narrow(needed_.first),
                                                .end = narrow(needed_.end),
                                                .is_stretched = is_stretched};
    wide_.transfers.push_back(view);
    return static_cast<std::uint8_t>(job_.transfer_count - 1);
  }

  std::uint8_t add_terms(const Step& step) {
    job_.terms.at(job_.term_count) = step.settings;
    wide_.terms.push_back(step);
    return static_cast<std::uint8_t>(job_.term_count++);
  }

  void start(const Operation& head) {
    if (job_.multiplies) {
      add_terms({{.kind = StepKind::normalize}});
    } else {
      add_transfer(head.x);
    }
  }

  void apply(const Step& step) {
    const pass::Step& settings = step.settings;
    if (step.operand) {
      const std::uint8_t operand = add_transfer(*step.operand, settings.is_stretched);
      emit({settings.kind == StepKind::add ? Kind::add : Kind::multiply, operand,
            settings.activation});
      if (job_.prefetched < 0 && plan_.program->is_blocked(step.operand->tensor))
        job_.prefetched = operand;
    } else if (settings.kind == StepKind::activate) {
      emit({Kind::activate, step.weights ? add_terms(step) : std::uint8_t{0}, settings.activation});
    } else {
      const std::uint8_t terms = add_terms(step);
      if (settings.statistics == Statistics::position) emit({Kind::normalize_positions, terms});
      emit({Kind::normalize, terms});
    }
  }

  const Plan& plan_;
  const Launch& launch_;
  WideLaunch& wide_;
  wide::Job& job_;
  // Of the result at hand:
  int64_t origin_ = 0;
  Range needed_;
};

wide::Product product_of(const Plan& plan, const Operation& operation, const Pass::Wide& end) {
  const Layer& layer = end.layer;
  const Range x =
      intersection(plan.ranges.extent(operation.x), plan.ranges.needed(operation.x.tensor));
  const int planes = wide::planes_of(layer.in_channels, plan.shape.type);
  return {.x = {.first = narrow(x.first), .end = narrow(x.end)},
          .planes = planes,
          .dilation = narrow(layer.dilation),
          .padding = end.padding,
          .pad_left = narrow(layer.pad_left),
          .pad_right = narrow(layer.pad_right),
          .weights = {.in_channels = narrow(layer.in_channels),
                      .out_channels = narrow(layer.out_channels),
                      .pairs = ceil_div(planes, 2)}};
}

wide::Job dense_job(wide::Job job, const Layer& layer, View x) {
  wide::Product& product = job.product;
  const int64_t period = layer.stride / std::gcd(layer.stride, layer.dilation);
  product.weights.taps =
      wide::Taps::dealt(narrow(layer.kernel_size), narrow(std::min(period, layer.kernel_size)));
  product.row_dilation = narrow(period * layer.dilation / layer.stride);
  product.first_read = narrow(x.left + job.first_position * layer.stride - layer.pad_left);
  return job;
}

/// Row q of x gives the full result's positions from q * stride on.
wide::Job transposed_job(wide::Job job, const Layer& layer, View x, int first_phase) {
  const auto dealt = wide::Taps::dealt(narrow(layer.kernel_size), narrow(layer.stride));
  const int taps = dealt.of(first_phase);
  const int64_t first_row = layer.pad_left / layer.stride;
  const int64_t end_row = ceil_div(layer.pad_left + job.sample_rows, layer.stride);
  job.sample_rows = narrow(end_row - first_row);
  job.first_position = narrow(first_row * layer.stride + first_phase - layer.pad_left);
  job.product.first_read = narrow(x.left + first_row - (taps - 1));
  wide::WeightLayout& weights = job.product.weights;
  weights.taps = wide::Taps::dealt(taps, 1);
  weights.out_stride = dealt.phases;
  weights.first_out_phase = first_phase;
  weights.out_phases = first_phase == 0 ? dealt.full_phases : dealt.phases - first_phase;
  job.out_phases = Divisor(weights.out_phases);
  job.weave_bits = std::min(std::countr_zero(static_cast<unsigned>(weights.out_phases)), 2);
  return job;
}

WideLaunch make_launch(const Plan& plan, const Launch& launch) {
  const Operation& head = plan.program->operations[launch.first];
  const auto* const end = head.ending<Pass::Wide>();
  const Range needed = plan.ranges.needed(head.result);
  WideLaunch wide;
  wide::Job job{.type = plan.shape.type,
                .batch = narrow(plan.shape.batch),
                .channels = narrow(plan.program->channels[head.result]),
                .sample_rows = narrow(needed.size()),
                .first_position = narrow(needed.first),
                .multiplies = end != nullptr};
  job.product.weights.out_channels = job.channels;
  Assembler(plan, launch, wide, job).assemble();
  if (end == nullptr) {
    wide.jobs = {job};
    return wide;
  }
  const Layer& layer = end->layer;
  job.product = product_of(plan, head, *end);
  if (layer.form == Layer::Form::dense) {
    wide.jobs = {dense_job(job, layer, head.x)};
    return wide;
  }
  wide.jobs = {transposed_job(job, layer, head.x, 0)};
  if (const int phase = narrow(layer.kernel_size % layer.stride); phase > 0) {
    wide.jobs.push_back(transposed_job(job, layer, head.x, phase));
  }
  return wide;
}

/// Only the wide kernel reads or writes a blocked tensor.
bool needs_wide_kernel(const Program& program, const Launch& launch) {
  const Operation& head = program.operations[launch.first];
  bool touches_blocks = program.is_blocked(head.result);
  head.for_each_operand([&](View view) { touches_blocks |= program.is_blocked(view.tensor); });
  return !launch.chain && (launch.count > 1 || touches_blocks);
}

void locate(wide::Transfer& transfer, View view, const Plan& plan, const NetworkArgs& args,
            std::byte* arena) {
  const Storage& storage = plan.storage[view.tensor];
  const int64_t first = transfer.is_stretched ? view.left : storage.first;
  const MutableSignal signal =
      plan.signal({.tensor = view.tensor, .first_channel = view.first_channel}, first, args, arena);
  transfer.data = signal.data;
  transfer.batch_stride = signal.batch_stride;
  transfer.channel_stride = signal.channel_stride;
  transfer.origin += narrow(first);
  transfer.is_blocked = plan.program->is_blocked(view.tensor);
  if (transfer.is_blocked) {
    transfer.phases = Divisor(narrow(plan.program->blocked_phases[view.tensor]));
  } else if (view.channels == 1) {
    transfer.channel_stride = 0;
  }
}

}  // namespace

void add_wide_launches(Plan& plan, int multiprocessors) {
  std::vector<Launch> joined;
  for (Launch& launch : plan.launches) {
    if (plan.program->operations[launch.first].joins_previous) {
      ++joined.back().count;
    } else {
      joined.push_back(std::move(launch));
    }
  }
  plan.launches = std::move(joined);

  plan.zeros_offset = plan.packed_bytes;
  plan.packed_bytes += wide::zero_bytes;
  for (Launch& launch : plan.launches) {
    if (!needs_wide_kernel(*plan.program, launch)) continue;
    WideLaunch wide = make_launch(plan, launch);
    wide.packed_offset = plan.packed_bytes;
    for (wide::Job& job : wide.jobs) {
      wide::choose_tiles(job, multiprocessors);
      plan.packed_bytes += job.product.weights.bytes();
    }
    launch.wide = std::make_unique<WideLaunch>(std::move(wide));
  }
}

void pack_wide_weights(const Plan& plan, const NetworkArgs& args, std::byte* packed,
                       const Context& context) {
  std::vector<wide::Packing> packings;
  for (const Launch& launch : plan.launches) {
    const auto* const end = plan.program->operations[launch.first].ending<Pass::Wide>();
    if (end == nullptr) continue;
    std::byte* next = packed + launch.wide->packed_offset;
    for (const wide::Job& job : launch.wide->jobs) {
      packings.push_back({args.weights[end->weights].weight, next, job.product.weights,
                          narrow(end->layer.kernel_size),
                          end->layer.form == Layer::Form::transposed});
      next += job.product.weights.bytes();
    }
  }
  if (packings.empty()) return;
  plan.wide_kernels->pack(packings, plan.shape.type, packed + plan.zeros_offset, context);
}

void run_wide_launch(const Plan& plan, const Launch& launch, const NetworkArgs& args,
                     std::byte* arena, const std::byte* packed, const Context& context) {
  const WideLaunch& wide = *launch.wide;
  const Operation& head = plan.program->operations[launch.first];
  const std::byte* weights = packed + wide.packed_offset;
  for (wide::Job job : wide.jobs) {
    for (int i = 0; i < job.transfer_count; ++i) {
      locate(job.transfers[i], wide.transfers[i], plan, args, arena);
    }
    for (int i = 0; i < job.term_count; ++i) {
      const Step& step = wide.terms[i];
      if (step.weights) job.terms[i].weights = args.weights[*step.weights];
      if (step.moments) job.terms[i].moments = plan.moments(step.moments->tensor, arena);
    }
    if (const auto* const end = head.ending<Pass::Wide>()) {
      job.terms[0].weights.beta = args.weights[end->weights].bias;
      locate(job.product.x, head.x, plan, args, arena);
      job.product.packed = weights;
      job.product.zeros = packed + plan.zeros_offset;
      weights += job.product.weights.bytes();
    }
    plan.wide_kernels->run(job, context);
  }
}

}  // namespace atrous::graph
