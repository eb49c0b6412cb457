// The row jobs of activations. A result may be any of its job's operands.
#pragma once

#include "pass_activations.hpp"
#include "training/jobs/draw_mask.hpp"
#include "training/jobs/segment.hpp"

namespace atrous::training {

/// Applies a leaky ReLU, and returns a bit for each value whose gradient passes unchanged.
template <class Lanes, class Values>
ATROUS_INLINE auto rectify(float slope, Pack<Values>& pack) {
  using Flags = typename Lanes::Flags;
  Flags signs{};
  for_each_in_pack([&](int i) {
    Values& x = pack.at[i];
    const Flags bit = Flags{} + (1 << i);
    if (slope == 0) {
      signs |= x <= 0 ? Flags{} : bit;
      x = Relu{}.value(x);
    } else {
      signs |= x > 0 ? bit : Flags{};
      x = LeakyRelu{slope}.value(x);
    }
  });
  return signs;
}

/// Takes gradients back through `rectify`.
template <class Flags, class Values>
ATROUS_INLINE void damp(float slope, Flags signs, Pack<Values>& pack) {
  for_each_in_pack([&](int i) {
    const Values damped = slope == 0 ? Values{} : pack.at[i] * slope;
    pack.at[i] = (signs & (1 << i)) != 0 ? pack.at[i] : damped;
  });
}

template <class Flags, class Values>
ATROUS_INLINE void drop(Flags kept, float gain, Pack<Values>& pack) {
  for_each_in_pack(
      [&](int i) { pack.at[i] *= (kept & (1 << i)) != 0 ? Values{} + gain : Values{}; });
}

/// result = post(dropout(mid(norm(x))) + addend), for leaky ReLUs. Their signs and the mask's are
/// all that the backward pass needs. Everything but x is optional.
struct Rectify {
  Extent extent{};
  Signal x{};
  const ChannelNorm* norm = nullptr;
  float mid_slope = 1;
  std::uint8_t* mid_signs = nullptr;
  Signal mask{};  ///< Of bytes.
  float gain = 1;
  std::uint8_t* kept_signs = nullptr;
  Signal addend{};
  float post_slope = 1;
  std::uint8_t* post_signs = nullptr;
  MutableSignal result{};

  template <class Lanes>
  ATROUS_INLINE void run(Place place) const {
    run_with<Lanes>(place, mask.data != nullptr, [&](auto span) { return span.read_mask(mask); });
  }

  template <class Lanes, class MaskOf>
  ATROUS_INLINE void run_with(Place place, bool drops, MaskOf mask_of) const {
    const ChannelNorm own = norm == nullptr ? ChannelNorm{} : norm[place.channel];
    for_each_span<Lanes>(extent, place, [&](auto span) {
      auto values = span.read(x);
      const auto more = span.read(addend);
      const auto kept = mask_of(span);
      if (norm != nullptr) {
        for_each_in_pack(
            [&](int i) { values.at[i] = (values.at[i] - own.mean) * own.scale + own.shift; });
      }
      if (mid_slope != 1) span.write_signs(mid_signs, rectify<Lanes>(mid_slope, values));
      if (drops) drop(kept, gain, values);
      span.write_signs(kept_signs, kept);
      if (addend.data != nullptr) for_each_in_pack([&](int i) { values.at[i] += more.at[i]; });
      if (post_slope != 1) span.write_signs(post_signs, rectify<Lanes>(post_slope, values));
      span.write(result, values);
    });
  }
};

/// The same with a mask that it draws, which has only strides. Drawing takes more registers.
struct DrawingRectify : Rectify {
  MaskStreams streams{};
  int64_t first_value = 0;

  template <class Lanes>
  ATROUS_INLINE void run(Place place) const {
    run_with<Lanes>(place, true, [&](auto span) {
      const int64_t start = first_value + span.offset_in(mask);
      return Lanes::deal([&](int position) { return streams.bits_from(start + position); });
    });
  }
};

/// Rectify's gradient without a norm, plus an addend. Each step is optional.
struct RectifierGradient {
  Extent extent{};
  Signal dy{};
  float slope = 0;
  const std::uint8_t* signs = nullptr;
  float gain = 1;
  const std::uint8_t* kept_signs = nullptr;
  Signal addend{};
  MutableSignal dx{};
  float post_slope = 0;
  const std::uint8_t* post_signs = nullptr;
  MutableSignal before_post{};  ///< The gradient of the sum, which may be wanted too.

  template <class Lanes>
  ATROUS_INLINE void run(Place place) const {
    for_each_span<Lanes>(extent, place, [&](auto span) {
      const auto passes = span.read_signs(signs);
      const auto passes_post = span.read_signs(post_signs);
      const auto kept = span.read_signs(kept_signs);
      auto gradients = span.read(dy);
      auto totals = span.read(addend);
      if (post_signs != nullptr) damp(post_slope, passes_post, gradients);
      span.write(before_post, gradients);
      if (kept_signs != nullptr) drop(kept, gain, gradients);
      damp(slope, passes, gradients);
      for_each_in_pack([&](int i) { totals.at[i] += gradients.at[i]; });
      span.write(dx, totals);
    });
  }
};

/// An activation with its weights, if its kind has any.
struct Nonlinearity {
  Activation activation{};
  Array weight{};
  Array beta{};
  bool shares_weights = false;

  /// Returns a function that calls its argument with the channel's definition.
  template <class Lanes>
  [[nodiscard]] ATROUS_INLINE auto of_channel(int64_t channel) const {
    const int64_t index = shares_weights ? 0 : channel;
    return [kind = activation, own_weight = Lanes::read(weight, index, 1),
            gain = pass::snake_gain(activation, Lanes::read(beta, index, 0))](auto action) {
      pass::with_definition<typename Lanes::Math>(kind, own_weight, gain, action);
    };
  }
};

/// Any activation's gradient, plus an optional addend. The parts are those of its weight's gradient
/// and of its beta's.
struct ActivationGradient {
  Extent extent{};
  Nonlinearity function{};
  Signal kept{};  ///< Its output if it has a gradient there, and else its input.
  Signal dy{};
  Signal addend{};
  MutableSignal dx{};
  Parts parts{};

  template <class Lanes>
  ATROUS_INLINE void run(Place place) const {
    using Values = typename Lanes::Math::Values;
    const auto with_definition = function.of_channel<Lanes>(place.channel);
    Values dweight{};
    Values dbeta{};
    for_each_span<Lanes>(extent, place, [&](auto span) {
      const auto values = span.read(kept);
      const auto gradients = span.read(dy);
      auto totals = span.read(addend);
      with_definition([&](auto definition) {
        for_each_in_pack([&](int i) {
          totals.at[i] += gradient(definition, values.at[i], gradients.at[i]);
          add_weight_gradients(definition, values.at[i], gradients.at[i], dweight, dbeta);
        });
      });
      span.write(dx, totals);
    });
    save_sums<Lanes>(parts, extent, place, dweight, dbeta);
  }

 private:
  template <class Definition, class Values>
  ATROUS_INLINE static Values gradient(Definition definition, Values value, Values dy) {
    if constexpr (requires { definition.gradient_at_output(value, dy); }) {
      return definition.gradient_at_output(value, dy);
    } else {
      return definition.gradient(value, dy);
    }
  }

  template <class Definition, class Values>
  ATROUS_INLINE static void add_weight_gradients(Definition definition, Values x, Values dy,
                                                 Values& dweight, Values& dbeta) {
    if constexpr (requires { definition.weight_gradient(x, dy); }) {
      dweight += definition.weight_gradient(x, dy);
    }
    if constexpr (requires { definition.beta_gradient(x, dy); }) {
      dbeta += definition.beta_gradient(x, dy);
    }
  }
};

/// DeepLIFT's rescale rule for activation(norm(x)), plus an optional addend: the derivative is the
/// slope between a reference and its sample. The extent has the batch of the references, which the
/// samples follow in x.
struct Rescale {
  /// Below this distance, the sample's own derivative stands for the slope.
  static constexpr float least_distance = 1e-6F;
  /// Below this one, the derivative midway is nearer to it than a rounded quotient.
  static constexpr float close_distance = 2e-3F;

  Extent extent{};
  int64_t references = 1;
  Nonlinearity function{};
  Signal x{};
  const ChannelNorm* norm = nullptr;
  Signal dy{};
  Signal addend{};
  MutableSignal dx{};

  template <class Lanes>
  ATROUS_INLINE void run(Place place) const {
    const auto with_definition = function.of_channel<Lanes>(place.channel);
    const ChannelNorm own = norm == nullptr ? ChannelNorm{0, 1, 0, 1} : norm[place.channel];
    const auto normalized = [&](auto value) { return (value - own.mean) * own.scale + own.shift; };
    const int64_t sample = extent.batch + place.sample / references;
    for_each_span<Lanes>(extent, place, [&](auto span) {
      const auto of_reference = span.read(x);
      const auto of_sample = Span<Lanes>{extent, sample, span.channel, span.first}.read(x);
      const auto gradients = span.read(dy);
      auto totals = span.read(addend);
      with_definition([&](auto definition) {
        for_each_in_pack([&](int i) {
          totals.at[i] += own.scale * multiply(definition, normalized(of_sample.at[i]),
                                               normalized(of_reference.at[i]), gradients.at[i]);
        });
      });
      span.write(dx, totals);
    });
  }

 private:
  template <class Definition, class Values>
  ATROUS_INLINE static Values multiply(Definition definition, Values sample, Values reference,
                                       Values dy) {
    const Values step = sample - reference;
    const Values distance = step < 0 ? -step : step;
    const Values point = distance < least_distance ? sample : reference + step / 2;
    // Every kink is at zero.
    const Values limit = sample * reference > 0 ? Values{} + close_distance : least_distance;
    const Values quotient = (definition.value(sample) - definition.value(reference)) / step;
    return distance < limit ? definition.gradient(point, dy) : quotient * dy;
  }
};

}  // namespace atrous::training
