// A dropout's mask alone. python/atrous/_training/dropout.py says when it is PyTorch's.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <limits>
#include <ranges>

#include "call.hpp"
#include "training/jobs.hpp"

namespace atrous::binding {
namespace {

using training::DrawMask;

/// The least word whose float in (0, 1], as cuRAND makes it, is not below this share.
std::uint32_t first_word_from(float share) {
  const auto words = std::views::iota(std::uint32_t{0}, ~std::uint32_t{0});
  return *std::ranges::partition_point(words, [&](std::uint32_t word) {
    return static_cast<float>(word) * 0x1p-32F + 0x1p-33F < share;
  });
}

void draw_mask(const Tensor& mask, std::int64_t seed, std::int64_t first_quad, std::int64_t streams,
               bool deals_pairs, double kept_share, std::int64_t flags) {
  constexpr std::int64_t most = std::numeric_limits<int>::max();
  const auto address = reinterpret_cast<std::uintptr_t>(mask.data_ptr());
  if (mask.scalar_type() != torch::headeronly::ScalarType::Bool || !mask.is_contiguous() ||
      mask.numel() == 0 || mask.numel() > most ||
      (address | mask.numel()) % DrawMask::item_bytes != 0 || streams < 1 || streams > most) {
    refuse("a mask takes whole, aligned words of bool, and at least one stream");
  }
  Call call(Place::of(mask), {flags});
  const Context& context = call.launch_context(0);
  const DrawMask job{.items = mask.numel() / DrawMask::item_bytes,
                     .seed = static_cast<std::uint64_t>(seed),
                     .first_quad = static_cast<std::uint64_t>(first_quad),
                     .streams = Divisor(static_cast<int>(streams)),
                     .deals_pairs = deals_pairs,
                     .first_dropped = first_word_from(static_cast<float>(kept_share)),
                     .mask = static_cast<std::uint64_t*>(mask.data_ptr())};
  training::job_runner(context.backend).run(job, context);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(atrous, library) {
  library.def(
      "_draw_mask(Tensor(a!) mask, int seed, int first_quad, int streams, bool deals_pairs, "
      "float kept_share, int flags) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(atrous, CPU, library) {
  library.impl("_draw_mask", TORCH_BOX(&draw_mask));
}
STABLE_TORCH_LIBRARY_IMPL(atrous, CUDA, library) {
  library.impl("_draw_mask", TORCH_BOX(&draw_mask));
}

}  // namespace atrous::binding
