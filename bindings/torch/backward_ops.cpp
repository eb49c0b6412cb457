#include <torch/csrc/stable/library.h>

#include <vector>

#include "atrous/training.hpp"
#include "call.hpp"
#include "tensors.hpp"

namespace atrous::binding {
namespace {

/// The bits of `wanted`, in the order of the forward's arguments.
enum class Gradient : std::uint8_t { x, weight, bias, residual, gamma, beta, count };

const ChannelNorm* view_saved_norm(Views& views, const Problem& problem, const Tensor& saved_norm) {
  return static_cast<const ChannelNorm*>(
      views.table("saved_norm", saved_norm, saved_norm_shape(problem), dtype_of(DataType::f32)));
}

/// Returns the wanted gradients only. Those of gamma and beta have gamma's type, or else float32.
std::vector<Tensor> run_backward(const Tensor& dy, const Tensor& x, const Tensor& weight,
                                 const OptionalTensor& bias, const OptionalTensor& gamma,
                                 const OptionalTensor& y, const OptionalTensor& saved_norm,
                                 const OptionalTensor& signs, const Tensor& packed_settings,
                                 std::int64_t wanted) {
  const Settings settings = Settings::unpack(packed_settings);
  const Flags flags = settings.flags;
  const Problem problem = problem_of(x, weight, settings);
  const Place place = Place::of(x);
  Call call(place, flags);

  Views views(place);
  BackwardArgs args{.dy = views.signal("dy", dy, output_shape(problem), problem.type),
                    .x = views.signal("x", x, input_shape(problem), problem.type),
                    .weight = views.array("weight", weight, weight_shape(problem)),
                    .bias = views.vector("bias", bias, problem.out_channels),
                    .residual_is_x = flags.residual_is_x()};
  if (y) args.y = views.signal("y", *y, output_shape(problem), problem.type);
  if (saved_norm) args.saved_norm = view_saved_norm(views, problem, *saved_norm);

  std::vector<Tensor> gradients;
  gradients.reserve(static_cast<std::size_t>(Gradient::count));
  const auto array = [&](Gradient gradient, Shape shape, DataType type) {
    if (((wanted >> static_cast<int>(gradient)) & 1) == 0) return MutableArray{};
    gradients.push_back(allocate(place, shape, dtype_of(type)));
    return MutableArray{gradients.back().data_ptr(), type};
  };
  const auto signal = [&](Gradient gradient, Shape shape) {
    return MutableSignal::dense(array(gradient, shape, problem.type).data, shape[1], shape[2]);
  };
  const DataType norm_type = gamma ? type_of("the norm's weight", *gamma) : DataType::f32;
  args.dx = signal(Gradient::x, input_shape(problem));
  args.dweight = array(Gradient::weight, weight_shape(problem), args.weight.type);
  args.dbias = array(Gradient::bias, {problem.out_channels}, args.bias.type);
  args.dresidual = signal(Gradient::residual, output_shape(problem));
  args.dgamma = array(Gradient::gamma, {problem.in_channels}, norm_type);
  args.dbeta = array(Gradient::beta, {problem.in_channels}, norm_type);

  const auto sign_bytes = static_cast<std::int64_t>(mid_signs_bytes(problem));
  backward(problem, args,
           signs ? views.table("signs", *signs, {sign_bytes}, aoti_torch_dtype_uint8()) : nullptr,
           call.launch_context(backward_workspace_bytes(problem, args, call.context())));
  return gradients;
}

void run_add_statistics_gradient(const Tensor& dx, const Tensor& x, const Tensor& saved_norm,
                                 const Tensor& mean_gradients, std::int64_t flag_bits) {
  const Problem problem = problem_of(x);
  const Place place = Place::of(x);
  Call call(place, Flags{flag_bits});
  Views views(place);
  if (!dx.is_contiguous()) refuse("dx must be contiguous");
  views.signal("dx", dx, input_shape(problem), problem.type);
  const StatisticsGradientArgs args{
      .x = views.signal("x", x, input_shape(problem), problem.type),
      .saved_norm = view_saved_norm(views, problem, saved_norm),
      .mean_gradients = static_cast<const float*>(views.table(
          "mean_gradients", mean_gradients, {2, problem.in_channels}, dtype_of(DataType::f32))),
      .dx = MutableSignal::dense(dx.mutable_data_ptr(), problem.in_channels, problem.length)};
  add_statistics_gradient(problem, args, call.launch_context(0));
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_backward", TORCH_BOX(&run_backward));
  library.impl("_add_statistics_gradient", TORCH_BOX(&run_add_statistics_gradient));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(atrous, library) {
  library.def(
      "_backward(Tensor dy, Tensor x, Tensor weight, Tensor? bias, Tensor? gamma, Tensor? y, "
      "Tensor? saved_norm, Tensor? signs, Tensor settings, int wanted) -> Tensor[]");
  library.def(
      "_add_statistics_gradient(Tensor(a!) dx, Tensor x, Tensor saved_norm, "
      "Tensor mean_gradients, int flags) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(atrous, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(atrous, CUDA, library) { implement(library); }

}  // namespace atrous::binding
