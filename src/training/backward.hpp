// The backward pass. Each operation takes its result's gradient, and adds to those of its operands.
#pragma once

#include "training/gradients.hpp"

namespace atrous::training {

struct Backward {
  Backward(Run& run, const GradientArgs& args);

  /// Those gradients of its own that an operation writes.
  [[nodiscard]] LayerGradients targets_of(const Operation& operation) const;
  void mark_written(const Operation& operation);
  [[nodiscard]] bool wants(View view) const { return is_differentiated[view.tensor]; }
  [[nodiscard]] Region all_of(View view) const {
    return region_of(view, {0, run.plan.length_of(view)});
  }
  /// What a pointwise operation reads of an operand.
  [[nodiscard]] Region read_by(const Operation& operation, View view) const;
  /// The gradient of what is computed of an operation's result.
  Buffer take_dy(const Operation& operation);

  /// Has a job add its dx to the region's gradient.
  template <class Job>
  void accumulate(const Region& region, Job job) {
    gradients.accumulate(region, [&](Signal addend, MutableSignal dx) {
      job.addend = addend;
      job.dx = dx;
      run.launch(job);
    });
  }
  /// Has the job write its parts, to memory that lasts as long as the result.
  template <class Job>
  Block launch_with_parts(Job job) {
    Block block = run.take_bytes(job.extent.segments() * sizeof(Sums));
    job.parts.sums = static_cast<Sums*>(block.get());
    run.launch(job);
    return block;
  }
  /// Adds up parts into `items` values of each array that is present.
  void sum_parts(const Extent& extent, const Block& parts, int64_t items, MutableArray first,
                 MutableArray second);
  /// Each row's sum of dy * x, or of dy if x is absent.
  Buffer sum_rows(const Extent& extent, Signal dy, Signal x);

  Run& run;
  const GradientArgs& args;
  Gradients gradients;
  std::vector<bool> is_differentiated;    ///< Of each tensor.
  std::vector<LayerGradients> unwritten;  ///< Of each set of weights.

  /// What a narrow layer must still add to its result's gradient.
  struct Debt {
    narrow::Owed owed;
    Block handover;
  };
  std::map<int, Debt> debts;  ///< By tensor.
};

/// Does nothing for an absent addend.
inline void append_sum(pass::Steps& steps, Signal addend) {
  if (addend.data == nullptr) return;
  steps.list[steps.count++] = {.kind = pass::Step::Kind::add, .operand = addend};
}

// backward_layers.cpp
void differentiate_layer(Backward& backward, const Operation& operation);
/// Of a layer without a norm, from the gradient of its convolution's result.
void differentiate_weights(Backward& backward, const Operation& operation, Signal dy);
void differentiate_filter(Backward& backward, const Operation& operation);
void differentiate_pad(Backward& backward, const Operation& operation);
void differentiate_spread(Backward& backward, const Operation& operation);
void differentiate_merge(Backward& backward, const Operation& operation);

// backward_steps.cpp
/// Takes a leaky ReLU's output gradient to its input's, in place if nothing else holds it.
Buffer through_signs(Run& run, const Extent& extent, Buffer dy, Activation activation,
                     std::optional<std::size_t> signs);
void differentiate_dropout(Backward& backward, const Operation& operation);
void differentiate_rectifier(Backward& backward, const Operation& operation);
void differentiate_activation(Backward& backward, const Operation& operation);
void rescale_activation(Backward& backward, const Operation& operation);
void differentiate_scale(Backward& backward, const Operation& operation);
void differentiate_sum(Backward& backward, const Operation& operation);
void differentiate_product(Backward& backward, const Operation& operation);
void differentiate_norm(Backward& backward, const Operation& operation);
void differentiate_softmax(Backward& backward, const Operation& operation);

}  // namespace atrous::training
