#pragma once

#include <cstdint>

#include "atrous/context.hpp"
#include "atrous/views.hpp"

namespace atrous {

/// result = first + second, or a copy of `first` if `second` is absent.
struct SumArgs {
  std::int64_t batch = 0;
  std::int64_t channels = 0;
  std::int64_t length = 0;
  DataType type = DataType::f32;
  Signal first{};
  Signal second{};
  MutableSignal result{};
};

/// What a back end implements for networks, beside its Kernels.
class NetworkKernels {
 public:
  virtual ~NetworkKernels() = default;

  virtual void sum(const SumArgs& args, const Context& context) const = 0;
};

/// For a back end that this build has.
const NetworkKernels& network_kernels(Backend backend);

namespace cpu {
const NetworkKernels& network_kernels();
}
namespace cuda::sm80 {
const NetworkKernels& network_kernels();
}
namespace cuda::sm90 {
const NetworkKernels& network_kernels();
}

}  // namespace atrous
