#pragma once

#include <concepts>
#include <cstdint>

#include "atrous/problem.hpp"

namespace atrous {

/// A (batch, channel, position) tensor of the problem's type whose positions are adjacent.
/// Strides count elements. Only the element's own alignment is needed. Null data means absent.
template <class Void>
struct BasicSignal {
  Void* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t channel_stride = 0;

  static constexpr BasicSignal dense(Void* data, std::int64_t channels, std::int64_t length) {
    return {data, channels * length, length};
  }
  template <std::same_as<const void> Const>
  constexpr operator BasicSignal<Const>() const {
    return {data, batch_stride, channel_stride};
  }
};
using Signal = BasicSignal<const void>;
using MutableSignal = BasicSignal<void>;

/// A dense parameter, buffer or parameter gradient, in a type of its own. Null data means absent.
template <class Void>
struct BasicArray {
  Void* data = nullptr;
  DataType type = DataType::f32;

  template <std::same_as<const void> Const>
  constexpr operator BasicArray<Const>() const {
    return {data, type};
  }
};
using Array = BasicArray<const void>;
using MutableArray = BasicArray<void>;

/// What the norm did to one channel: (x - mean) * scale + shift, with scale = gamma * inv_std.
struct alignas(16) ChannelNorm {
  float mean;
  float scale;
  float shift;
  float inv_std;
};

}  // namespace atrous
