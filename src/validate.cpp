#include "validate.hpp"

#include <cstdint>
#include <sstream>

#include "activation.hpp"

namespace atrous {
namespace {

// Kernels hold channels and taps in 32 bits. These limits also keep sizes from overflowing 64.
constexpr std::int64_t max_channels_or_taps = std::int64_t{1} << 20;
constexpr std::int64_t max_dilation = std::int64_t{1} << 30;
constexpr std::int64_t max_extent = std::int64_t{1} << 40;

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

void require_range(const char* name, std::int64_t value, std::int64_t least, std::int64_t most) {
  require(value >= least, name, " must be at least ", least, ", but is ", value);
  require(value <= most, name, " must be at most ", most, ", but is ", value);
}

template <class Function>
void require_parameter(const char* name, Function function, float parameter) {
  if constexpr (requires { function.is_valid(); }) {
    require(function.is_valid(), "the ", Function::parameter_name, " of ", name, " must be ",
            Function::parameter_rule, ", but is ", parameter);
  }
}

void require_activation(const char* name, Activation activation) {
  const auto kind = static_cast<std::size_t>(activation.kind);
  require(kind < activation_kinds, name, " must be a leaky ReLU outside a network, but has kind ",
          kind);
  with_kind(activation,
            [&](auto function) { require_parameter(name, function, activation.slope); });
}

void require_signal(const Problem& problem, const char* name, Signal signal) {
  require(signal.data != nullptr || problem.batch == 0, name, " is missing");
}

}  // namespace

void validate(const Problem& problem) {
  require_range("batch", problem.batch, 0, max_extent);
  require_range("in_channels", problem.in_channels, 1, max_channels_or_taps);
  require_range("out_channels", problem.out_channels, 1, max_channels_or_taps);
  require_range("length", problem.length, 1, max_extent);
  require_range("kernel_size", problem.kernel_size, 1, max_channels_or_taps);
  require_range("dilation", problem.dilation, 1, max_dilation);
  require_range("left padding", problem.pad_left, 0, max_extent);
  require_range("right padding", problem.pad_right, 0, max_extent);
  require(problem.output_length() >= 1, "the padded length, ",
          problem.length + problem.pad_left + problem.pad_right,
          ", is less than the dilated kernel's span, ",
          (problem.kernel_size - 1) * problem.dilation + 1);
  require_activation("pre", problem.pre);
  require_activation("mid", problem.mid);
  require_activation("post", problem.post);
  require(problem.norm == Norm::none || problem.eps >= 0, "eps must not be negative, but is ",
          problem.eps);
  require(problem.norm != Norm::batch || problem.batch != 1 || problem.length != 1,
          "batch statistics need more than 1 value per channel, but x has shape (1, ",
          problem.in_channels, ", 1)");
}

void validate(const Problem& problem, const ForwardArgs& args) {
  validate(problem);
  require_signal(problem, "x", args.x);
  require_signal(problem, "y", args.y);
  require(args.y.data == nullptr || args.y.data != args.x.data, "y must not overlap x");
  require(args.weight.data != nullptr, "weight is missing");
  const bool has_running = args.running_mean.data != nullptr;
  require(has_running == (args.running_var.data != nullptr),
          "running_mean and running_var must be given together");
  require(has_running || problem.norm != Norm::running,
          "Norm::running needs running_mean and running_var");
  require(problem.norm != Norm::none ||
              (!has_running && args.gamma.data == nullptr && args.beta.data == nullptr),
          "gamma, beta and running statistics need a norm, but the problem has Norm::none");
  require(problem.norm != Norm::batch || !has_running || args.momentum.has_value() ||
              args.batches_tracked != nullptr,
          "a cumulative average (no momentum) needs batches_tracked");
}

void validate(const Problem& problem, const BackwardArgs& args) {
  validate(problem);
  require_signal(problem, "dy", args.dy);
  require_signal(problem, "x", args.x);
  require(args.weight.data != nullptr, "weight is missing");
  require(with_kind(problem.post,
                    []<class Function>(Function) { return HasGradientAtOutput<Function>; }),
          "post's gradient does not follow from y for this kind of activation");
  if (!problem.post.is_identity())
    require_signal(problem, "y, which post's gradient needs,", args.y);
  require(problem.norm == Norm::none || args.saved_norm != nullptr, "saved_norm is missing");
  require(problem.norm != Norm::none || (args.dgamma.data == nullptr && args.dbeta.data == nullptr),
          "dgamma and dbeta need a norm, but the problem has Norm::none");
  require(!args.residual_is_x || (problem.in_channels == problem.out_channels &&
                                  problem.length == problem.output_length()),
          "residual_is_x needs x and y of one shape, but x is (", problem.batch, ", ",
          problem.in_channels, ", ", problem.length, ") and y is (", problem.batch, ", ",
          problem.out_channels, ", ", problem.output_length(), ")");
}

void validate(const Problem& problem, const StatisticsGradientArgs& args) {
  validate(problem);
  require_signal(problem, "x", args.x);
  require_signal(problem, "dx", args.dx);
  require(args.saved_norm != nullptr, "saved_norm is missing");
  require(args.mean_gradients != nullptr, "mean_gradients is missing");
}

void validate_moments(const Problem& problem, Signal x, const double* moments) {
  validate(problem);
  require_signal(problem, "x", x);
  require(moments != nullptr, "moments is missing");
}

void validate_workspace(const Context& context, std::size_t needed) {
  const std::size_t given = context.workspace == nullptr ? 0 : context.workspace_bytes;
  require(given >= needed, "the workspace has ", given, " bytes, but this call needs ", needed);
  require(reinterpret_cast<std::uintptr_t>(context.workspace) % workspace_alignment == 0,
          "the workspace must be aligned to ", workspace_alignment, " bytes");
}

}  // namespace atrous
