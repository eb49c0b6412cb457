// Weight norm for many layers at once. `pairs` holds each one's magnitudes and then its directions.
#include <torch/csrc/stable/library.h>

#include <limits>
#include <vector>

#include "call.hpp"
#include "training/jobs.hpp"

namespace atrous::binding {
namespace {

using Tensors = std::vector<Tensor>;
using training::NormalizeWeights;

/// Without `dweights`, the weights. With them, the gradients of `pairs`.
Tensors normalize(const Tensors& pairs, const Tensors& dweights, std::int64_t flags) {
  const bool is_backward = !dweights.empty();
  if (pairs.empty() || pairs.size() != 2 * (is_backward ? dweights.size() : pairs.size() / 2)) {
    refuse("weight norm takes a magnitude and a direction for each weight");
  }
  const Place place = Place::of(pairs.front());
  Call call(place, {flags});
  const Context& context = call.launch_context(0);
  Views views(place);
  Tensors results;
  NormalizeWeights job{.extent = {1, 0, 1}, .tensors = {}};
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    const Tensor& magnitudes = pairs[i];
    const Tensor& directions = pairs[i + 1];
    const Shape shape = directions.sizes();
    const DataType type = type_of("a weight's direction", directions);
    const auto view = [&](const char* name, const Tensor& tensor, Shape own_shape) {
      const Array array = views.array(name, tensor, own_shape);
      if (array.type != type)
        refuse(name, " has type ", text_of(array.type), ", not ", text_of(type));
      return array.data;
    };
    const auto make = [&](Shape own_shape) {
      return results.emplace_back(allocate(place, own_shape, dtype_of(type))).data_ptr();
    };
    constexpr std::int64_t max_rows =
        std::numeric_limits<int>::max() / NormalizeWeights::max_tensors;
    if (shape.size() != 3 || directions.numel() == 0 || shape[0] > max_rows) {
      refuse("weight norm can't take a weight of shape ", text_of(shape));
    }
    const SignalShape column{shape[0], 1, 1};
    NormalizeWeights::Tensor& tensor = job.tensors[job.count++];
    job.extent.channels += shape[0];
    tensor.magnitudes = view("a weight's magnitude", magnitudes, column);
    tensor.directions = view("a weight's direction", directions, shape);
    tensor.dweights = is_backward ? view("a weight's gradient", dweights[i / 2], shape) : nullptr;
    tensor.dmagnitudes = is_backward ? make(column) : nullptr;
    tensor.results = make(shape);
    tensor.row_length = shape[1] * shape[2];
    tensor.end_row = static_cast<int>(job.extent.channels);
    tensor.type = type;
    if (job.count < NormalizeWeights::max_tensors && i + 2 < pairs.size()) continue;
    training::job_runner(context.backend).run(job, context);
    job.extent.channels = job.count = 0;
  }
  return results;
}

Tensors normalize_forward(const Tensors& pairs, std::int64_t flags) {
  return normalize(pairs, {}, flags);
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_normalize_weights", TORCH_BOX(&normalize_forward));
  library.impl("_normalize_weights_backward", TORCH_BOX(&normalize));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(atrous, library) {
  library.def("_normalize_weights(Tensor[] pairs, int flags) -> Tensor[]");
  library.def(
      "_normalize_weights_backward(Tensor[] pairs, Tensor[] dweights, int flags) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(atrous, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(atrous, CUDA, library) { implement(library); }

}  // namespace atrous::binding
