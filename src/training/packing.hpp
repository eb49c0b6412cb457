// A pass packs its layers' weights in one launch. Its rehearsal finds out which, and how.
#pragma once

#include <vector>

#include "linked_kernels.hpp"

namespace atrous::training {

class WeightPacker {
 public:
  /// In a rehearsal.
  void add(const LinkedKernels& kernels, const LayerPacking& packing);
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  void pack(std::byte* memory, const Context& context);
  /// Asked in the rehearsal's order. Null if the layer must pack for itself.
  const void* next(const LayerPacking& wanted);

 private:
  const LinkedKernels* kernels_ = nullptr;
  std::vector<LayerPacking> packings_;
  std::size_t bytes_ = 0;
  std::size_t next_ = 0;
};

}  // namespace atrous::training
