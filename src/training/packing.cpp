#include "training/packing.hpp"

#include <utility>

#include "graph/arena.hpp"

namespace atrous::training {
namespace {

/// A launch is little beside packing more. Just before its layer, that also fills the L2 cache.
constexpr std::size_t most_layer_bytes = std::size_t{4} << 20;

std::size_t room_of(const LayerPacking& packing) {
  return round_up(packing.bytes(), graph::Arena::alignment);
}

}  // namespace

void WeightPacker::add(const LinkedKernels& kernels, const LayerPacking& packing) {
  if (packing.bytes() > most_layer_bytes) return;
  kernels_ = &kernels;
  packings_.push_back(packing);
  bytes_ += room_of(packing);
}

void WeightPacker::pack(std::byte* memory, const Context& context) {
  for (LayerPacking& packing : packings_) {
    packing.packed = std::exchange(memory, memory + room_of(packing));
  }
  if (kernels_ != nullptr) kernels_->pack(packings_, context);
}

const void* WeightPacker::next(const LayerPacking& wanted) {
  const bool is_packed = next_ < packings_.size() && packings_[next_].gives_same_as(wanted);
  return is_packed ? packings_[next_++].packed : nullptr;
}

}  // namespace atrous::training
