// Writes out a mask that a network would draw. python/atrous/_training/dropout.py says when.
#include <torch/csrc/stable/library.h>

#include <limits>

#include "call.hpp"
#include "network_arguments.hpp"
#include "training/jobs.hpp"

namespace atrous::binding {
namespace {

void draw_mask(const Tensor& mask, const std::vector<std::int64_t>& fields, std::int64_t flags) {
  constexpr std::int64_t word = sizeof(std::uint64_t);
  const std::vector<MaskDraw> draws = draws_of(fields);
  const auto address = reinterpret_cast<std::uintptr_t>(mask.data_ptr());
  if (!is_mask(mask) || !mask.is_contiguous() || mask.numel() == 0 ||
      mask.numel() > std::numeric_limits<int>::max() || (address | mask.numel()) % word != 0 ||
      draws.size() != 1 || draws.front().streams < 1) {
    refuse("a mask takes whole, aligned words of bool, and one draw with at least one stream");
  }
  Call call(Place::of(mask), {flags});
  const Context& context = call.launch_context(0);
  const training::DrawMask job{mask.numel() / word, training::MaskStreams(draws.front()),
                               static_cast<std::uint64_t*>(mask.data_ptr())};
  training::job_runner(context.backend).run(job, context);
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_draw_mask", TORCH_BOX(&draw_mask));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(atrous, library) {
  library.def("_draw_mask(Tensor(a!) mask, int[] draw, int flags) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(atrous, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(atrous, CUDA, library) { implement(library); }

}  // namespace atrous::binding
