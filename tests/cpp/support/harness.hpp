#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <new>
#include <random>

#include "atrous/atrous.hpp"
#include "support/tensor.hpp"

namespace atrous::test {

/// Gives the same numbers with every standard library, which the standard distributions do not.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(engine_() % (most - least + 1));
  }
  bool coin() { return between(0, 1) == 1; }
  double uniform(double low, double high) {
    return low + (high - low) * static_cast<double>(engine_() >> 11) * 0x1p-53;
  }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[engine_() % choices.size()];
  }
  void fill(Tensor& tensor, double low, double high) {
    for (int64_t i = 0; i < tensor.size(); ++i) tensor.set(i, uniform(low, high));
  }

 private:
  std::mt19937_64 engine_;
};

/// A context with a workspace of exactly `bytes`, full of NaNs.
class Workspace {
 public:
  Workspace(Context context, std::size_t bytes);
  [[nodiscard]] const Context& context() const { return context_; }

 private:
  struct Free {
    void operator()(void* memory) const {
      operator delete(memory, std::align_val_t{workspace_alignment});
    }
  };
  std::unique_ptr<void, Free> memory_;
  Context context_;
};

/// Runs a test once on each CPU back end, and skips those that this machine lacks.
class OnEveryBackend : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override;
  static Context context() { return {.backend = GetParam()}; }
};

/// The error allowed in a value of this type, as a share of the tensor's magnitude.
double tolerance(DataType type);

/// Finite values may differ by `tolerance` times the largest expected one, or times `magnitude` if
/// that is more. The others must match.
testing::AssertionResult is_close(const Values& actual, const Values& expected, double tolerance,
                                  double magnitude = 1);

}  // namespace atrous::test
