// Calls of a layer on the GPU, on random data, with the plans that are being steered to.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <vector>

#include "atrous/atrous.hpp"
#include "cuda/core/launch.cuh"
#include "plan/arithmetic.hpp"
#include "tuner/layers.hpp"

namespace atrous::tuner {

using cuda::check;

/// Device memory that is handed out from its start, anew for each layer.
class Pool {
 public:
  /// Holds copies of `pattern`, whose size divides `bytes`.
  template <class T>
  Pool(std::size_t bytes, const std::vector<T>& pattern) : bytes_(bytes) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes));
    memory_.reset(static_cast<std::byte*>(memory));
    check(cudaMemcpy(memory, pattern.data(), pattern.size() * sizeof(T), cudaMemcpyHostToDevice));
    for (std::size_t done = pattern.size() * sizeof(T); done < bytes; done *= 2) {
      check(cudaMemcpy(memory_.get() + done, memory, std::min(done, bytes - done),
                       cudaMemcpyDeviceToDevice));
    }
    check(cudaDeviceSynchronize());
  }

  void* take(std::int64_t bytes) {
    std::byte* const piece = memory_.get() + used_;
    used_ += round_up(bytes, 512);
    if (used_ > bytes_) throw Error("a layer is too large for the tuner's memory");
    return piece;
  }
  void clear() { used_ = 0; }

 private:
  std::unique_ptr<std::byte, decltype(&cudaFree)> memory_{nullptr, cudaFree};
  std::size_t bytes_;
  std::size_t used_ = 0;
};

/// Zeros would draw less power than real data, and run faster.
template <class Bits>
std::vector<Bits> normal_values() {
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  std::vector<Bits> values(1 << 20);
  for (Bits& bits : values)
    bits = std::bit_cast<std::uint32_t>(normal(random)) >> (32 - 8 * sizeof(Bits));
  return values;
}

struct Pools {
  static constexpr std::size_t gigabyte = std::size_t{1} << 30;
  Pool floats{3 * gigabyte, normal_values<std::uint32_t>()};
  Pool bfloats{2 * gigabyte, normal_values<std::uint16_t>()};
  Pool zeros{1 << 20, std::vector<float>(256, 0)};
  Pool ones{1 << 20, std::vector<float>(256, 1)};
  Pool outputs{5 * gigabyte, std::vector<float>(256)};
};

enum class Pass : std::uint8_t { inference, training_forward, input_gradient, weight_gradient };

/// Calls take turns at several sets of tensors, so that a large input has left the L2 cache.
class LayerCalls {
 public:
  LayerCalls(const Layer& layer, Pools& pools, cudaStream_t stream) : layer_(layer) {
    const Problem& problem = layer.problem;
    const int element_bytes = size_of(problem.type);
    Pool& inputs = problem.type == DataType::f32 ? pools.floats : pools.bfloats;
    for (Pool* pool : {&inputs, &pools.zeros, &pools.ones, &pools.outputs}) pool->clear();
    const auto signal = [&](Pool& pool, std::int64_t channels) {
      void* data = pool.take(problem.batch * channels * problem.length * element_bytes);
      return MutableSignal::dense(data, channels, problem.length);
    };
    const auto array = [&](Pool& pool, std::int64_t count, DataType type) {
      return MutableArray{pool.take(count * size_of(type)), type};
    };
    const auto norm_array = [&](Pool& pool) {
      return problem.norm == Norm::none ? MutableArray{}
                                        : array(pool, problem.in_channels, DataType::f32);
    };
    const std::int64_t weights = problem.in_channels * problem.out_channels * problem.kernel_size;
    forward_ = {.weight = array(inputs, weights, problem.type),
                .bias = array(inputs, problem.out_channels, problem.type),
                .gamma = norm_array(pools.ones),
                .running_mean = norm_array(pools.zeros),
                .running_var = norm_array(pools.ones),
                .momentum = 0.0,
                .saved_norm = static_cast<ChannelNorm*>(
                    pools.outputs.take(problem.in_channels * std::int64_t{sizeof(ChannelNorm)}))};
    backward_ = {.weight = forward_.weight,
                 .saved_norm = forward_.saved_norm,
                 .residual_is_x = layer.residual == plan::Addend::input,
                 .dweight = array(pools.outputs, weights, problem.type),
                 .dbias = array(pools.outputs, problem.out_channels, problem.type),
                 .dgamma = norm_array(pools.outputs),
                 .dbeta = norm_array(pools.outputs)};

    const std::int64_t x_bytes =
        problem.batch * problem.in_channels * problem.length * element_bytes;
    const std::int64_t l2_bytes = cuda::device_attribute(cudaDevAttrL2CacheSize);
    sets_.resize(std::clamp<std::int64_t>(ceil_div(2 * l2_bytes, x_bytes), 2, 6));
    for (Tensors& set : sets_) {
      set = {signal(inputs, problem.in_channels), signal(inputs, problem.out_channels),
             signal(pools.outputs, problem.out_channels),
             signal(pools.outputs, problem.in_channels)};
    }
    context_ = {.device = Device::cuda,
                .backend = layer.backend,
                .workspace = pools.outputs.take(Pools::gigabyte),
                .workspace_bytes = Pools::gigabyte,
                .stream = stream};
  }

  [[nodiscard]] int count() const { return static_cast<int>(sets_.size()); }

  /// Queues `count()` calls. A gradient needs a forward pass before it.
  void run(Pass pass) const {
    Problem problem = layer_.problem;
    const bool has_norm = problem.norm != Norm::none;
    if (has_norm && (pass == Pass::training_forward || pass == Pass::weight_gradient))
      problem.norm = Norm::batch;
    for (const Tensors& set : sets_) {
      if (pass == Pass::inference || pass == Pass::training_forward) {
        ForwardArgs args = forward_;
        args.x = set.x;
        args.y = set.y;
        if (layer_.residual != plan::Addend::none)
          args.residual = layer_.residual == plan::Addend::input ? set.x : set.like_y;
        forward(problem, args, context_);
      } else {
        BackwardArgs args = backward_;
        args.x = set.x;
        args.dy = set.like_y;
        // With a norm, the weight gradient's kernel also has a part in dx.
        if (pass == Pass::input_gradient || has_norm) args.dx = set.dx;
        if (pass == Pass::input_gradient) args.dweight = args.dbias = {};
        backward(problem, args, context_);
      }
    }
  }

 private:
  struct Tensors {
    Signal x;
    Signal like_y;
    MutableSignal y;
    MutableSignal dx;
  };

  Layer layer_;
  ForwardArgs forward_;
  BackwardArgs backward_;
  std::vector<Tensors> sets_;
  Context context_;
};

}  // namespace atrous::tuner
