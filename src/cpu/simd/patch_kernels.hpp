#pragma once

#include "cpu/simd/activate.hpp"
#include "cpu/simd/patch_access.hpp"

// The elementwise work before and after the multiplications.
namespace atrous::cpu::ATROUS_ISA {

struct Normalizer {
  explicit Normalizer(const ChannelNorm& norm)
      : mean(broadcast(norm.mean)), scale(broadcast(norm.scale)), shift(broadcast(norm.shift)) {}

  Floats operator()(Floats x) const { return multiply_add(x - mean, scale, shift); }

  Floats mean;
  Floats scale;
  Floats shift;
};

/// The patch that starts some elements further on. An absent one stays absent.
template <class Void>
inline BasicPatch<Void> moved(BasicPatch<Void> patch, DataType type, int64_t elements) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  if (patch.data == nullptr) return patch;
  return {static_cast<Byte*>(patch.data) + elements * (type == DataType::f32 ? 4 : 2),
          patch.row_stride};
}

template <class Function>
inline void stage_with(Function function, PatchShape shape, ChannelPatches source,
                       PaddedRows staged) {
  const int64_t padding = shape.length < staged.width ? shape.rows * staged.width : 0;
  // Between the ends of a single row, the values will cover all.
  const int64_t head = shape.rows == 1 ? staged.zeros_before : padding;
  const int64_t tail = shape.rows == 1 ? staged.zeros_before + shape.length : padding;
  for (int64_t channel = 0; channel < source.channels; ++channel) {
    float* const rows = staged.data + channel * staged.channel_stride;
    for (int64_t t = 0; t < head; t += lanes) store(rows + t, Floats{});
    for (int64_t t = tail; t < padding; t += lanes) store(rows + t, Floats{});
    const Normalizer normalize(source.norms ? source.norms[channel] : ChannelNorm{0, 1, 0, 1});
    const Patch patch = moved(source.first, shape.type, channel * source.channel_stride);
    // What a partial vector writes past its row is zeros, which a later row may overwrite.
    for_each_place(shape, [=](auto place) {
      const Floats active = function(normalize(place.read(patch)));
      store(rows + staged.zeros_before + place.index(staged.width),
            place.inside_or(active, Floats{}));
    });
  }
}

[[gnu::flatten]] inline void stage(PatchShape shape, const ChannelPatches& source,
                                   const PaddedRows& staged) {
  if (is_identity(source.activation)) {
    return stage_with([](Floats x) { return x; }, shape, source, staged);
  }
  with_activation(source.activation, [&](auto function) {
    stage_with([=](Floats x) { return activate(function, x); }, shape, source, staged);
  });
}

[[gnu::flatten]] inline void finish_forward(PatchShape shape, const ChannelSums& sums,
                                            const ForwardEpilogue& epilogue) {
  const Activation mid = epilogue.mid;
  const Activation post = epilogue.post;
  const bool activates = !is_identity(mid) || !is_identity(post);
  for (int64_t channel = 0; channel < sums.channels; ++channel) {
    const float* const row = sums.data + channel * sums.channel_stride;
    const Floats scale = broadcast(epilogue.scales == nullptr ? 1 : epilogue.scales[channel]);
    const Floats shift = broadcast(epilogue.shifts == nullptr ? 0 : epilogue.shifts[channel]);
    const Patch residual =
        moved(epilogue.residual, shape.type, channel * epilogue.residual_channel_stride);
    const MutablePatch y = moved(epilogue.y, shape.type, channel * epilogue.y_channel_stride);
    for_each_place(shape, [=](auto place) {
      Floats value = multiply_add(load(row + place.index(shape.length)), scale, shift);
      if (activates) value = activate(mid, value);
      if (residual.data != nullptr) value += place.read(residual);
      place.write(y, activates ? activate(post, value) : value);
    });
  }
}

[[gnu::flatten]] inline SumPair finish_gradient(PatchShape shape, const float* sums,
                                                const GradientEpilogue& epilogue) {
  const Normalizer normalize(epilogue.prologue.norm);
  Floats plain{};
  Floats weighted{};
  for_each_place(shape, [=, &plain, &weighted](auto place) {
    const Floats x = place.read(epilogue.x);
    const Floats unmasked = place.inside_or(load(sums + place.index(shape.length)), Floats{});
    const Floats gradient = with_activation(epilogue.prologue.activation, [&](auto function) {
      return input_gradient(function, ActivationEnd::input, normalize(x), unmasked);
    });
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

[[gnu::flatten]] inline void activation_gradient(PatchShape shape, Activation activation,
                                                 ActivationEnd end, Patch value, Patch gradient,
                                                 MutablePatch result) {
  with_activation(activation, [=](auto function) {
    for_each_place(shape, [=](auto place) {
      place.write(result, input_gradient(function, end, place.read(value), place.read(gradient)));
    });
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
