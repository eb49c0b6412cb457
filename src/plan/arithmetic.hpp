#pragma once

#include <cstdint>

namespace atrous {

template <class A, class B>
constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// Division of non-negative ints by a multiplication, for kernels: a GPU has no divider.
class Divisor {
 public:
  constexpr Divisor() = default;
  constexpr explicit Divisor(int value) : value_(value) {
    while ((std::int64_t{1} << (shift_ - 31)) < value) ++shift_;
    multiplier_ = static_cast<std::uint32_t>(ceil_div(std::int64_t{1} << shift_, value));
  }

  struct Result {
    int quotient;
    int remainder;
  };
  [[nodiscard]] constexpr Result divide(int dividend) const {
    const auto quotient = static_cast<int>(
        (std::uint64_t{static_cast<std::uint32_t>(dividend)} * multiplier_) >> shift_);
    return {quotient, dividend - quotient * value_};
  }
  [[nodiscard]] constexpr int value() const { return value_; }

 private:
  int value_ = 1;
  int shift_ = 31;
  std::uint32_t multiplier_ = 1U << 31;
};

}  // namespace atrous
