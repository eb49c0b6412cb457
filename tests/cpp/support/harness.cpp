#include "support/harness.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>
#include <utility>

namespace atrous::test {

Workspace::Workspace(Context context, std::size_t bytes)
    : memory_(operator new(bytes, std::align_val_t{workspace_alignment})),
      context_(std::move(context)) {
  std::memset(memory_.get(), 0xff, bytes);
  context_.workspace = memory_.get();
  context_.workspace_bytes = bytes;
}

void OnEveryBackend::SetUp() {
  const std::vector<Backend> backends = available_backends(Device::cpu);
  if (std::count(backends.begin(), backends.end(), GetParam()) == 0) {
    GTEST_SKIP() << "this machine cannot run " << name_of(GetParam());
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, OnEveryBackend,
                         testing::Values(Backend::cpu_portable, Backend::cpu_avx2,
                                         Backend::cpu_avx512),
                         [](const auto& test) { return std::string(name_of(test.param)); });

double tolerance(DataType type) {
  if (type == DataType::f32) return 1e-5;
  return type == DataType::f16 ? 0x1p-9 : 0x1p-6;
}

testing::AssertionResult is_close(const Values& actual, const Values& expected, double tolerance,
                                  double magnitude) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  for (const double value : expected) {
    if (std::isfinite(value)) magnitude = std::max(magnitude, std::abs(value));
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const bool same =
        actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]));
    if (same || std::abs(actual[i] - expected[i]) <= tolerance * magnitude) continue;
    return testing::AssertionFailure() << "value " << i << " is " << actual[i] << ", not "
                                       << expected[i] << " within " << tolerance * magnitude;
  }
  return testing::AssertionSuccess();
}

}  // namespace atrous::test
