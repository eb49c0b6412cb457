#include <torch/csrc/stable/library.h>

#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

#include "atrous/training.hpp"
#include "call.hpp"
#include "tensors.hpp"

namespace atrous::binding {
namespace {

/// The core converts any parameter, but a drop-in refuses the mixtures that PyTorch refuses.
void check_types(const Problem& problem, const ForwardArgs& args) {
  const auto check = [&](const char* name, Array array, bool may_be_f32) {
    if (array.data == nullptr || array.type == problem.type) return;
    if (may_be_f32 && array.type == DataType::f32) return;
    refuse(name, " has type ", text_of(array.type), ", but x has type ", text_of(problem.type));
  };
  check("weight", args.weight, false);
  check("bias", args.bias, false);
  check("the norm's weight", args.gamma, true);
  check("the norm's bias", args.beta, true);
  check("running_mean", args.running_mean, true);
  check("running_var", args.running_var, true);
}

/// Whether the convolution costs no more than the trip through memory that `mid`'s signs take.
bool repeats_cheaply(const Problem& problem, const Context& context) {
  constexpr std::int64_t memory_bound_depth = 256;
  return selected_backend(context) == Backend::cuda_wgmma &&
         (problem.allow_tf32 || problem.type != DataType::f32) &&
         problem.in_channels * problem.kernel_size <= memory_bound_depth;
}

/// Returns y. With `for_backward` it adds the saved norm and `mid`'s signs, where there are any.
template <bool for_backward>
std::conditional_t<for_backward, std::tuple<Tensor, OptionalTensor, OptionalTensor>, Tensor>
run_forward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
            const OptionalTensor& residual, const OptionalTensor& gamma, const OptionalTensor& beta,
            const OptionalTensor& running_mean, const OptionalTensor& running_var,
            const OptionalTensor& batches_tracked, const Tensor& packed_settings) {
  const Settings settings = Settings::unpack(packed_settings);
  const Flags flags = settings.flags;
  const Problem problem = problem_of(x, weight, settings);
  const Place place = Place::of(x);
  Call call(place, flags);
  const std::size_t workspace_bytes = forward_workspace_bytes(problem, call.context());

  Views views(place);
  const std::int64_t channels = problem.in_channels;
  ForwardArgs args{
      .x = views.signal("x", x, input_shape(problem), problem.type),
      .weight = views.array("weight", weight, weight_shape(problem)),
      .bias = views.vector("bias", bias, problem.out_channels),
      .gamma = views.vector("the norm's weight", gamma, channels),
      .beta = views.vector("the norm's bias", beta, channels),
      .running_mean = views.buffer("running_mean", running_mean, channels),
      .running_var = views.buffer("running_var", running_var, channels),
      .batches_tracked = views.counter("num_batches_tracked", batches_tracked),
      .momentum = flags.cumulative_average() ? std::nullopt : std::optional(settings.momentum)};
  const SignalShape shape = output_shape(problem);
  if (flags.residual_is_x() && shape == input_shape(problem)) {
    args.residual = args.x;
  } else if (flags.residual_is_x() || residual) {
    args.residual = views.signal("residual", residual ? *residual : x, shape, problem.type);
  }
  if (!flags.autocast()) check_types(problem, args);

  Tensor y = allocate(place, shape, dtype_of(problem.type));
  args.y = MutableSignal::dense(y.data_ptr(), shape[1], shape[2]);
  OptionalTensor saved_norm;
  if (for_backward && problem.norm != Norm::none) {
    saved_norm = allocate(place, saved_norm_shape(problem), dtype_of(DataType::f32));
    args.saved_norm = static_cast<ChannelNorm*>(saved_norm->data_ptr());
  }
  OptionalTensor signs;
  if (for_backward && flags.keeps_signs() && !repeats_cheaply(problem, call.context())) {
    const auto bytes = static_cast<std::int64_t>(mid_signs_bytes(problem));
    signs = allocate(place, {bytes}, aoti_torch_dtype_uint8());
  }
  forward(problem, args, signs ? signs->data_ptr() : nullptr, call.launch_context(workspace_bytes));
  if (problem.norm == Norm::batch) views.write_back();

  if constexpr (for_backward) {
    return {std::move(y), std::move(saved_norm), std::move(signs)};
  } else {
    return y;
  }
}

Tensor run_batch_moments(const Tensor& x, std::int64_t flag_bits) {
  const Problem problem = problem_of(x);
  const Place place = Place::of(x);
  Call call(place, Flags{flag_bits});
  const std::size_t workspace_bytes = forward_workspace_bytes(problem, call.context());
  Views views(place);
  const Signal signal = views.signal("x", x, input_shape(problem), problem.type);
  Tensor moments = allocate(place, {2, problem.in_channels}, aoti_torch_dtype_float64());
  batch_moments(problem, signal, static_cast<double*>(moments.data_ptr()),
                call.launch_context(workspace_bytes));
  return moments;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_infer", TORCH_BOX(&run_forward<false>));
  library.impl("_forward", TORCH_BOX(&run_forward<true>));
  library.impl("_batch_moments", TORCH_BOX(&run_batch_moments));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(atrous, library) {
  const std::string arguments =
      "(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, Tensor? gamma, Tensor? beta, "
      "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? batches_tracked, "
      "Tensor settings)";
  library.def(("_infer" + arguments + " -> Tensor").c_str());
  library.def(("_forward" + arguments + " -> (Tensor, Tensor?, Tensor?)").c_str());
  library.def("_batch_moments(Tensor x, int flags) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(atrous, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(atrous, CUDA, library) { implement(library); }

}  // namespace atrous::binding
