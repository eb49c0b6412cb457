#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "atrous/views.hpp"
#include "reference/reference.hpp"

namespace atrous::test {

using reference::Values;
using std::int64_t;

/// Spare elements before the data, after each row and after each sample.
struct Gaps {
  int64_t front = 0;
  int64_t row = 0;
  int64_t sample = 0;
};

/// Typed storage that starts as NaNs and ends with its last element, so that a stray access shows.
/// A default one is absent.
class Tensor {
 public:
  Tensor() = default;
  Tensor(DataType type, int64_t batch, int64_t channels, int64_t length, Gaps gaps = {});
  Tensor(DataType type, int64_t size) : Tensor(type, 1, 1, size) {}

  [[nodiscard]] bool present() const { return !bytes_.empty(); }
  [[nodiscard]] DataType type() const { return type_; }
  [[nodiscard]] int64_t size() const { return batch_ * channels_ * length_; }
  [[nodiscard]] const std::vector<std::byte>& bytes() const { return bytes_; }
  MutableSignal signal() { return {data(), batch_stride_, channel_stride_}; }
  MutableArray array() { return {data(), type_}; }

  /// Indices count as if the tensor were dense. Values are rounded to the type.
  void set(int64_t index, double value);
  void assign(const Values& values);
  [[nodiscard]] Values values() const;
  [[nodiscard]] bool gaps_untouched() const;

 private:
  void* data() { return present() ? bytes_.data() + front_ * size_of(type_) : nullptr; }
  [[nodiscard]] int64_t offset(int64_t index) const;

  DataType type_ = DataType::f32;
  int64_t batch_ = 0;
  int64_t channels_ = 0;
  int64_t length_ = 0;
  int64_t front_ = 0;
  int64_t channel_stride_ = 0;
  int64_t batch_stride_ = 0;
  std::vector<std::byte> bytes_;
};

}  // namespace atrous::test
