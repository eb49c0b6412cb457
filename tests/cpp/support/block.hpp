#pragma once

#include <optional>
#include <string>
#include <vector>

#include "support/harness.hpp"

namespace atrous::test {

struct Shape {
  int64_t batch;
  int64_t channels;
  int64_t length;
  int64_t kernel_size;
  int64_t dilation;
};

/// conv(relu(norm(x))) with "same" padding.
Problem same_length(Shape shape, Norm norm = Norm::batch, DataType type = DataType::f32);

/// Every tensor of a forward and a backward call. Inputs start random, far from the defaults.
/// Assign `{}` to a tensor to leave it out.
struct Block {
  /// `irregular` gives each signal gaps and each parameter a type at random.
  explicit Block(const Problem& problem, std::uint64_t seed = 0, bool irregular = false);

  ForwardArgs forward_args();
  BackwardArgs backward_args();
  void run_forward(const Context& context);
  void run_backward(const Context& context);
  [[nodiscard]] reference::Inputs inputs() const;

  /// Runs both directions and compares every present output with the oracle's.
  void expect_correct(const Context& context);

  Problem problem;
  bool residual_is_x = false;
  std::optional<double> momentum = 0.1;
  int64_t batches_tracked = 0;
  std::vector<ChannelNorm> saved_norm;
  Tensor x, weight, bias, residual, gamma, beta, running_mean, running_var, y;
  Tensor dy, dx, dresidual, dweight, dbias, dgamma, dbeta;

 private:
  reference::Forward avoid_kinks();
};

}  // namespace atrous::test
