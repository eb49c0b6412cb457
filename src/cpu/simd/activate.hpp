#pragma once

#include "activation.hpp"
#include "cpu/simd/vector.hpp"

// An activation's definition, applied to a vector: at once if it takes one, or else lane by lane.
namespace atrous::cpu::ATROUS_ISA {

template <class Function>
concept TakesVectors = requires(Function function) { function.value(Floats{}); };

template <class Function>
inline Floats activate(Function function, Floats x) {
  if constexpr (TakesVectors<Function>) {
    return function.value(x);
  } else {
    for (int lane = 0; lane < lanes; ++lane) x[lane] = function.value(x[lane]);
    return x;
  }
}

/// Chooses the definition anew for each vector, where a loop for each would be too much code.
inline Floats activate(Activation activation, Floats x) {
  return with_activation(activation, [=](auto function) { return activate(function, x); });
}

template <class Function>
inline Floats input_gradient(Function function, ActivationEnd end, Floats value, Floats dy) {
  if constexpr (TakesVectors<Function>) {
    return gradient_at(end, function, value, dy);
  } else {
    for (int lane = 0; lane < lanes; ++lane)
      dy[lane] = gradient_at(end, function, value[lane], dy[lane]);
    return dy;
  }
}

}  // namespace atrous::cpu::ATROUS_ISA
