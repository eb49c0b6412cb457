// What the operators share: their options, and the device, stream and workspace of a call.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "atrous/atrous.hpp"
#include "tensors.hpp"

namespace atrous::binding {

/// python/atrous/_native.py has the same layout.
struct Flags {
  std::int64_t bits = 0;

  [[nodiscard]] Norm norm() const { return static_cast<Norm>(bits & 3); }
  [[nodiscard]] bool cumulative_average() const { return (bits & 4) != 0; }
  [[nodiscard]] bool residual_is_x() const { return (bits & 8) != 0; }
  [[nodiscard]] bool allow_tf32() const { return (bits & 16) != 0; }
  [[nodiscard]] bool autocast() const { return (bits & 32) != 0; }
  [[nodiscard]] bool keeps_signs() const { return (bits & 64) != 0; }
  [[nodiscard]] Backend backend() const { return static_cast<Backend>((bits >> 8) & 255); }
  [[nodiscard]] std::size_t shared_memory_limit() const { return bits >> 16; }
};

/// A call's scalars. They arrive in one float64 CPU tensor, in this order, because PyTorch takes
/// far longer to pass twelve scalars to an operator than one tensor.
struct Settings {
  std::int64_t dilation = 1;
  std::int64_t pad_left = 0;
  std::int64_t pad_right = 0;
  Activation pre{};  ///< Each is two values: its kind and its parameter.
  Activation mid{};
  Activation post{};
  double eps = 0;
  double momentum = 0;
  Flags flags{};

  static Settings unpack(const Tensor& packed);
};

/// For the operations that only involve x.
Problem problem_of(const Tensor& x);
Problem problem_of(const Tensor& x, const Tensor& weight, const Settings& settings);

inline SignalShape input_shape(const Problem& problem) {
  return {problem.batch, problem.in_channels, problem.length};
}
inline SignalShape output_shape(const Problem& problem) {
  return {problem.batch, problem.out_channels, problem.output_length()};
}
inline SignalShape weight_shape(const Problem& problem) {
  return {problem.out_channels, problem.in_channels, problem.kernel_size};
}
inline std::array<std::int64_t, 2> saved_norm_shape(const Problem& problem) {
  return {problem.in_channels, sizeof(ChannelNorm) / sizeof(float)};
}

/// Makes a device current, and gives a context on PyTorch's stream, threads and allocator.
class Call {
 public:
  Call(Place place, Flags flags);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  [[nodiscard]] const Context& context() const { return context_; }
  /// Adds the workspace, once, and notes the back end for `last_backend`.
  const Context& launch_context(std::size_t workspace_bytes);

 private:
  Place place_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  OptionalTensor cpu_workspace_;
  Context context_;
};

/// A Backend's value, or one of these two.
inline constexpr std::int64_t nothing_ran = 0;
inline constexpr std::int64_t stock_ran = -1;
std::int64_t last_backend();
void set_last_backend(std::int64_t backend);

}  // namespace atrous::binding
