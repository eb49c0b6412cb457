#include "support/tensor.hpp"

#include <algorithm>

#include "cpu/elements.hpp"

namespace atrous::test {
namespace {

constexpr std::byte poison{0xff};  // A NaN in every type.

}  // namespace

Tensor::Tensor(DataType type, int64_t batch, int64_t channels, int64_t length, Gaps gaps)
    : type_(type),
      batch_(batch),
      channels_(channels),
      length_(length),
      front_(gaps.front),
      channel_stride_(length + gaps.row),
      batch_stride_(channels * channel_stride_ + gaps.sample) {
  if (size() > 0) bytes_.assign((offset(size() - 1) + 1) * size_of(type), poison);
}

int64_t Tensor::offset(int64_t index) const {
  const int64_t row = index / length_;
  return front_ + row / channels_ * batch_stride_ + row % channels_ * channel_stride_ +
         index % length_;
}

void Tensor::set(int64_t index, double value) {
  cpu::write({bytes_.data(), type_}, offset(index), value);
}

void Tensor::assign(const Values& values) {
  for (int64_t i = 0; i < size(); ++i) set(i, values.at(i));
}

Values Tensor::values() const {
  Values values(size());
  for (int64_t i = 0; i < size(); ++i) values[i] = cpu::read({bytes_.data(), type_}, offset(i));
  return values;
}

bool Tensor::gaps_untouched() const {
  auto gap = bytes_.begin();
  for (int64_t i = 0; i < size(); i += length_) {
    const auto row = bytes_.begin() + offset(i) * size_of(type_);
    if (std::count(gap, row, poison) != row - gap) return false;
    gap = row + length_ * size_of(type_);
  }
  return true;
}

}  // namespace atrous::test
