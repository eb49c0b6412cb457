#pragma once

#include "cpu/simd/patch_access.hpp"

// The elementwise work before and after the multiplications.
namespace atrous::cpu::ATROUS_ISA {

/// A leaky ReLU. With slope 0 it selects instead of multiplying, since 0 * inf is NaN.
class Leaky {
 public:
  explicit Leaky(float slope) : slope_(broadcast(slope)), leaks_(slope_ != 0) {}

  Floats operator()(Floats input) const { return input < 0 ? leak(input) : input; }

  /// `value` is the input or the output. As in PyTorch, a NaN there lets ReLU's gradient pass.
  [[nodiscard]] Floats gradient(Floats value, Floats output_gradient) const {
    const Mask passes = (value > 0) | ~((value <= 0) | leaks_);
    return passes ? output_gradient : leak(output_gradient);
  }

 private:
  [[nodiscard]] Floats leak(Floats value) const {
    return (Floats)((Mask)(value * slope_) & leaks_);
  }

  Floats slope_;
  Mask leaks_;
};

struct Normalizer {
  explicit Normalizer(const ChannelNorm& norm)
      : mean(broadcast(norm.mean)), scale(broadcast(norm.scale)), shift(broadcast(norm.shift)) {}

  Floats operator()(Floats x) const { return multiply_add(x - mean, scale, shift); }

  Floats mean;
  Floats scale;
  Floats shift;
};

[[gnu::flatten]] inline void stage(PatchShape shape, Patch source, Prologue prologue,
                                   PaddedRows staged) {
  const Normalizer normalize(prologue.norm);
  const Leaky activate(prologue.slope);
  if (shape.length < staged.width) {
    __builtin_memset(staged.data, 0, shape.rows * staged.width * sizeof(float));
  }
  float* const values = staged.data + staged.zeros_before;
  const int64_t width = staged.width;
  // What a partial vector writes past its row is zeros, which a later row may overwrite.
  if (prologue.slope == 1) {
    for_each_place(shape, [=](auto place) {
      store(values + place.index(width), place.inside_or(normalize(place.read(source)), Floats{}));
    });
  } else {
    for_each_place(shape, [=](auto place) {
      const Floats active = activate(normalize(place.read(source)));
      store(values + place.index(width), place.inside_or(active, Floats{}));
    });
  }
}

[[gnu::flatten]] inline void finish_forward(PatchShape shape, const float* sums,
                                            ForwardEpilogue epilogue) {
  const Floats bias = broadcast(epilogue.bias);
  const Leaky mid(epilogue.mid_slope);
  const Leaky post(epilogue.post_slope);
  const bool activates = epilogue.mid_slope != 1 || epilogue.post_slope != 1;
  for_each_place(shape, [=](auto place) {
    Floats value = load(sums + place.index(shape.length)) + bias;
    if (activates) value = mid(value);
    if (epilogue.residual.data != nullptr) value += place.read(epilogue.residual);
    place.write(epilogue.y, activates ? post(value) : value);
  });
}

[[gnu::flatten]] inline SumPair finish_gradient(PatchShape shape, const float* sums,
                                                GradientEpilogue epilogue) {
  const Normalizer normalize(epilogue.prologue.norm);
  const Leaky activate(epilogue.prologue.slope);
  Floats plain{};
  Floats weighted{};
  for_each_place(shape, [=, &plain, &weighted](auto place) {
    const Floats x = place.read(epilogue.x);
    const Floats unmasked = place.inside_or(load(sums + place.index(shape.length)), Floats{});
    const Floats gradient = activate.gradient(normalize(x), unmasked);
    plain += gradient;
    weighted = multiply_add(gradient, x - normalize.mean, weighted);
    if (epilogue.dx.data == nullptr) return;
    const Floats addend = epilogue.addend.data == nullptr ? Floats{} : place.read(epilogue.addend);
    place.write(epilogue.dx, multiply_add(gradient, normalize.scale, addend));
  });
  return {add_lanes(plain), add_lanes(weighted)};
}

[[gnu::flatten]] inline SumPair moments(PatchShape shape, Patch x, float pivot) {
  Doubles sum{};
  Doubles squares{};
  for_each_place(shape, [=, &sum, &squares](auto place) {
    const WidenedFloats wide = widen(place.inside_or(place.read(x), broadcast(pivot)));
    const Doubles low = wide.low - double{pivot};
    const Doubles high = wide.high - double{pivot};
    sum += low + high;
    squares += low * low + high * high;
  });
  return {add_lanes(sum), add_lanes(squares)};
}

[[gnu::flatten]] inline void activation_gradient(PatchShape shape, float slope, Patch output,
                                                 Patch gradient, MutablePatch result) {
  const Leaky activate(slope);
  for_each_place(shape, [=](auto place) {
    place.write(result, activate.gradient(place.read(output), place.read(gradient)));
  });
}

[[gnu::flatten]] inline void statistics_gradient(PatchShape shape, StatisticsGradient terms,
                                                 Patch x, MutablePatch dx) {
  for_each_place(shape, [=](auto place) {
    const Floats correction = multiply_add(place.read(x) - terms.mean, broadcast(terms.factor),
                                           broadcast(terms.constant));
    place.write(dx, place.read({dx.data, dx.row_stride}) - correction);
  });
}

[[gnu::flatten]] inline double sum(const float* values, int64_t count) {
  Doubles total{};
  for_each_place_of<DataType::f32>({DataType::f32, 1, count}, [&](auto place) {
    const WidenedFloats wide = widen(place.read({values, 0}));
    total += wide.low + wide.high;
  });
  return add_lanes(total);
}

}  // namespace atrous::cpu::ATROUS_ISA
