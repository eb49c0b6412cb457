// PyTorch tensors as the core's views, checked on the way.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "atrous/atrous.hpp"

namespace atrous::binding {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;
using SignalShape = std::array<std::int64_t, 3>;

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

std::string text_of(Shape shape);
const char* text_of(DataType type);

/// PyTorch's code for a type.
std::int32_t dtype_of(DataType type);
DataType type_of(const char* name, const Tensor& tensor);

/// A PyTorch device.
struct Place {
  std::int32_t type = 0;
  std::int32_t index = -1;

  static Place of(const Tensor& tensor);
  [[nodiscard]] bool is_cuda() const { return type == aoti_torch_device_type_cuda(); }
  bool operator==(const Place&) const = default;
};

[[noreturn]] void refuse_allocation(Place place, std::int64_t bytes);

/// A new contiguous tensor of at most three dimensions.
Tensor allocate(Place place, Shape shape, std::int32_t dtype);

/// Views of one call's tensors, which must all be on one device. It owns the contiguous copies of
/// those whose strides the core does not take.
class Views {
 public:
  explicit Views(Place place) : place_(place) {}

  Signal signal(const char* name, const Tensor& tensor, Shape shape, DataType type);
  Array array(const char* name, const Tensor& tensor, Shape shape);
  /// One value a channel, or absent.
  Array vector(const char* name, const OptionalTensor& tensor, std::int64_t channels);
  /// A tensor that the core takes as a plain pointer.
  const void* table(const char* name, const Tensor& tensor, Shape shape, std::int32_t dtype);

  /// Like `vector`, for a buffer that the core updates. Call `write_back` afterwards.
  MutableArray buffer(const char* name, const OptionalTensor& tensor, std::int64_t channels);
  std::int64_t* counter(const char* name, const OptionalTensor& tensor);
  void write_back() const;

 private:
  void check(const char* name, const Tensor& tensor, Shape shape) const;
  const Tensor& dense_copy(const Tensor& tensor);

  Place place_;
  std::vector<Tensor> copies_;
  std::vector<std::array<Tensor, 2>> buffers_and_copies_;
};

}  // namespace atrous::binding
