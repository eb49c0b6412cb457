// Parameters whose type is known only at run time, so that one kernel serves all.
#pragma once

#include "cuda/core/element.cuh"

namespace atrous::cuda {

/// An element of an array. Making one starts its load without a branch, so several overlap.
class Parameter {
 public:
  Parameter() = default;
  __device__ Parameter(Array array, int index, bool exists = true)
      : type_(array.type), exists_(exists && array.data != nullptr) {
    const auto address = reinterpret_cast<std::uintptr_t>(array.data) +
                         static_cast<std::uintptr_t>(index) * size_of(type_);
    ptx::load_global_if<4>(exists_ && type_ == DataType::f32, address, wide_);
    ptx::load_global_if<2>(exists_ && type_ != DataType::f32, address, narrow_);
  }

  [[nodiscard]] __device__ float value(float absent = 0) const {
    const float narrow = type_ == DataType::f16 ? element_of<__half>(narrow_, 0)
                                                : element_of<__nv_bfloat16>(narrow_, 0);
    const float value = type_ == DataType::f32 ? __uint_as_float(wide_) : narrow;
    return exists_ ? value : absent;
  }

 private:
  DataType type_ = DataType::f32;
  bool exists_ = false;
  std::uint32_t wide_ = 0;
  std::uint32_t narrow_ = 0;
};

}  // namespace atrous::cuda
