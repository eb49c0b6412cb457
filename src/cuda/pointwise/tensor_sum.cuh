// The sums and copies of a network that no layer takes in.
#pragma once

#include "cuda/pointwise/elementwise.cuh"
#include "network_kernels.hpp"

namespace atrous::cuda {

struct SumOrCopy {
  bool is_sum;

  struct Channel {
    __device__ void load(const SumOrCopy& /*function*/, int /*channel*/) {}
    __device__ auto bind(const SumOrCopy& function) const {
      return [is_sum = function.is_sum](float first, float second) {
        return is_sum ? first + second : first;
      };
    }
  };
};

template <class Arch>
void launch_sum(const SumArgs& args, const Context& context) {
  const bool is_sum = args.second.data != nullptr;
  with_element_type(args.type, [&]<class T>(T) {
    launch_elementwise<Arch, T>(
        elementwise_job<T>({args.batch, args.channels, args.length}, SumOrCopy{is_sum}, args.first,
                           is_sum ? args.second : args.first, args.result),
        context);
  });
}

}  // namespace atrous::cuda
