#include "tensors.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <memory>

#include "cuda_obstacle.hpp"

namespace atrous::binding {
namespace {

std::int32_t dtype_of(const Tensor& tensor) {
  std::int32_t dtype = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return dtype;
}

std::string text_of(Place place) {
  return place.is_cuda() ? "cuda:" + std::to_string(place.index) : "cpu";
}

void copy(const Tensor& target, const Tensor& source) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(target.get(), source.get(), 0));
}

/// malloc often gives large blocks back to the system, and then each call faults their pages in.
void prefer_huge_pages(void* data, std::size_t bytes) {
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  if (std::align(huge_page, huge_page, data, bytes) == nullptr) return;
  madvise(data, bytes / huge_page * huge_page, MADV_HUGEPAGE);  // A refusal costs only speed.
}

}  // namespace

std::string text_of(Shape shape) {
  std::string text = "(";
  for (const std::int64_t size : shape) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(size);
  }
  return text + (shape.size() == 1 ? ",)" : ")");
}

const char* text_of(DataType type) {
  if (type == DataType::f32) return "float32";
  return type == DataType::f16 ? "float16" : "bfloat16";
}

std::int32_t dtype_of(DataType type) {
  if (type == DataType::f32) return aoti_torch_dtype_float32();
  return type == DataType::f16 ? aoti_torch_dtype_float16() : aoti_torch_dtype_bfloat16();
}

DataType type_of(const char* name, const Tensor& tensor) {
  const std::int32_t dtype = dtype_of(tensor);
  for (const DataType type : {DataType::f32, DataType::bf16, DataType::f16}) {
    if (dtype == dtype_of(type)) return type;
  }
  refuse(name, " has type ", torch::headeronly::toString(tensor.scalar_type()),
         ", but this call needs float32, bfloat16 or float16");
}

Place Place::of(const Tensor& tensor) {
  Place place;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &place.type));
  if (place.is_cuda()) place.index = tensor.get_device_index();
  return place;
}

// The stable ABI drops the allocator's own exception. Batch-size finders look for these words.
void refuse_allocation(Place place, std::int64_t bytes) {
  if (const std::string fault = place.is_cuda() ? gpu_fault() : ""; !fault.empty()) {
    refuse("atrous could not allocate on ", text_of(place), ", because CUDA failed: ", fault);
  }
  refuse(place.is_cuda() ? "CUDA" : "CPU", " out of memory. atrous could not allocate ", bytes,
         " bytes on ", text_of(place));
}

Tensor allocate(Place place, Shape shape, std::int32_t dtype) {
  SignalShape strides{};
  std::int64_t elements = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    strides.at(axis) = elements;
    if (__builtin_mul_overflow(elements, std::max<std::int64_t>(shape[axis], 1), &elements)) {
      refuse("a tensor of shape ", text_of(shape), " is too large");
    }
  }
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(static_cast<std::int64_t>(shape.size()), shape.data(),
                               strides.data(), dtype, place.type, place.index,
                               &handle) != TORCH_SUCCESS) {
    refuse_allocation(place,
                      static_cast<std::int64_t>(elements * aoti_torch_dtype_element_size(dtype)));
  }
  Tensor tensor(handle);
  if (!place.is_cuda()) {
    prefer_huge_pages(tensor.data_ptr(), tensor.numel() * aoti_torch_dtype_element_size(dtype));
  }
  return tensor;
}

void Views::check(const char* name, const Tensor& tensor, Shape shape) const {
  if (const Place place = Place::of(tensor); place != place_) {
    refuse(name, " is on ", text_of(place), ", but x is on ", text_of(place_));
  }
  if (!tensor.sizes().equals(shape)) {
    refuse(name, " has shape ", text_of(tensor.sizes()), ", but must have shape ", text_of(shape));
  }
}

const Tensor& Views::dense_copy(const Tensor& tensor) {
  copies_.push_back(allocate(place_, tensor.sizes(), dtype_of(tensor)));
  copy(copies_.back(), tensor);
  return copies_.back();
}

Signal Views::signal(const char* name, const Tensor& tensor, Shape shape, DataType type) {
  check(name, tensor, shape);
  if (const DataType own = type_of(name, tensor); own != type) {
    refuse(name, " has type ", text_of(own), ", but x has type ", text_of(type));
  }
  const Shape strides = tensor.strides();
  if (strides[2] == 1 || shape[2] == 1) return {tensor.const_data_ptr(), strides[0], strides[1]};
  return Signal::dense(dense_copy(tensor).const_data_ptr(), shape[1], shape[2]);
}

Array Views::array(const char* name, const Tensor& tensor, Shape shape) {
  check(name, tensor, shape);
  const DataType type = type_of(name, tensor);
  return {(tensor.is_contiguous() ? tensor : dense_copy(tensor)).const_data_ptr(), type};
}

Array Views::vector(const char* name, const OptionalTensor& tensor, std::int64_t channels) {
  return tensor ? array(name, *tensor, {channels}) : Array{};
}

const void* Views::table(const char* name, const Tensor& tensor, Shape shape, std::int32_t dtype) {
  check(name, tensor, shape);
  if (dtype_of(tensor) != dtype) refuse(name, " has the wrong type");
  const void* data = tensor.const_data_ptr();
  const bool aligned = reinterpret_cast<std::uintptr_t>(data) % alignof(ChannelNorm) == 0;
  return aligned && tensor.is_contiguous() ? data : dense_copy(tensor).const_data_ptr();
}

MutableArray Views::buffer(const char* name, const OptionalTensor& tensor, std::int64_t channels) {
  if (!tensor) return {};
  check(name, *tensor, {channels});
  const DataType type = type_of(name, *tensor);
  if (tensor->is_contiguous()) return {tensor->mutable_data_ptr(), type};
  buffers_and_copies_.push_back({*tensor, dense_copy(*tensor)});
  return {copies_.back().mutable_data_ptr(), type};
}

std::int64_t* Views::counter(const char* name, const OptionalTensor& tensor) {
  if (!tensor) return nullptr;
  check(name, *tensor, tensor->sizes());
  if (tensor->numel() != 1 || dtype_of(*tensor) != aoti_torch_dtype_int64()) {
    refuse(name, " must be a single int64");
  }
  return static_cast<std::int64_t*>(tensor->mutable_data_ptr());
}

void Views::write_back() const {
  for (const auto& [buffer, dense] : buffers_and_copies_) copy(buffer, dense);
}

}  // namespace atrous::binding
