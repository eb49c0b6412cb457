#include "network_kernels.hpp"

#include <cstring>

#include "cpu/elements.hpp"
#include "cpu/parallel.hpp"

namespace atrous::cpu {
namespace {

void sum_row(DataType type, int64_t length, const void* first, const void* second, void* result) {
  if (second == nullptr) {
    std::memcpy(result, first, length * size_of(type));
  } else if (type == DataType::f32) {
    const auto* const floats = static_cast<const float*>(first);
    std::transform(floats, floats + length, static_cast<const float*>(second),
                   static_cast<float*>(result), std::plus());
  } else {
    for (int64_t t = 0; t < length; ++t) {
      write({result, type}, t, read({first, type}, t) + read({second, type}, t));
    }
  }
}

class CpuNetworkKernels final : public NetworkKernels {
 public:
  void sum(const SumArgs& args, const Context& context) const override {
    const DataType type = args.type;
    const auto sum_patch = [&](int64_t channel, int64_t /*index*/, Tile tile) {
      for (int64_t sample = tile.samples.first; sample < tile.samples.end(); ++sample) {
        const Tile row{{sample, 1}, tile.positions};
        sum_row(type, row.size(), row.of(args.first, type, channel).data,
                row.of(args.second, type, channel).data, row.of(args.result, type, channel).data);
      }
    };
    for_each_patch(context, args.channels, elementwise_tiling(args.batch, args.length), sum_patch);
  }
};

}  // namespace

const NetworkKernels& network_kernels() {
  static const CpuNetworkKernels kernels;
  return kernels;
}

}  // namespace atrous::cpu
