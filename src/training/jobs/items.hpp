// An item job handles small arrays, a scalar at a time. It offers run(item), or else sums each
// item's term(item, index) in a fixed order and hands that to finish(item, totals). The back end's
// `Scalars` offer read(array, index, absent) and write(array, index, value).
#pragma once

#include "pass.hpp"
#include "training/jobs/segment.hpp"

namespace atrous::training {

struct Totals {
  double first;
  double second;
};

ATROUS_INLINE Totals scaled(Sums sums, double factor) {
  return {sums.first * factor, sums.second * factor};
}

/// Adds up runs of parts. Each result is optional.
struct SumParts {
  int64_t items = 0;
  int64_t terms = 0;
  const Sums* parts = nullptr;
  MutableArray first{};
  MutableArray second{};
  int64_t taps = 1;  ///< This many items share a value of `second`.

  template <class Scalars>
  [[nodiscard]] ATROUS_INLINE Totals term(int64_t item, int64_t index) const {
    return scaled(parts[item * terms + index], 1);
  }

  template <class Scalars>
  ATROUS_INLINE void finish(int64_t item, Totals totals) const {
    Scalars::write(first, item, totals.first);
    if (item % taps == 0) Scalars::write(second, item / taps, totals.second);
  }
};

/// The gradients of a derivation's sources, from those of its results. It writes only the taps that
/// the derivation reads. An item is a pair of an input and an output channel.
struct DerivationGradient {
  int64_t items = 0;
  pass::Derivation derivation{};  ///< Only its sizes.
  const float* derived_dweight = nullptr;
  const float* derived_dbias = nullptr;
  MutableArray dweight{};
  MutableArray dbias{};
  bool adds_to_dbias = false;

  /// Where the derived weights have a phase's first tap.
  [[nodiscard]] constexpr int64_t derived_start(int64_t out, int64_t in, int64_t phase) const {
    const int64_t row = derivation.is_transposed ? phase * derivation.out_channels + out
                                                 : out * derivation.phases + phase;
    return (row * derivation.in_channels + in) * derivation.taps;
  }
  /// A transposed layer's taps change their order.
  [[nodiscard]] constexpr int64_t turned(int64_t tap) const {
    return derivation.is_transposed ? derivation.taps - 1 - tap : tap;
  }

  template <class Scalars>
  ATROUS_INLINE void sum_bias(int64_t out) const {
    if (dbias.data == nullptr) return;
    double total = adds_to_dbias ? Scalars::read(dbias, out, 0) : 0;
    for (int64_t phase = 0; phase < (derivation.is_transposed ? derivation.phases : 1); ++phase) {
      total += derived_dbias[phase * derivation.out_channels + out];
    }
    Scalars::write(dbias, out, total);
  }

  template <class Scalars>
  ATROUS_INLINE void run(int64_t item) const {
    const int64_t out = item / derivation.in_channels;
    const int64_t in = item % derivation.in_channels;
    const int64_t filter = derivation.is_transposed ? in * derivation.out_channels + out : item;
    for (int64_t phase = 0; dweight.data != nullptr && phase < derivation.phases; ++phase) {
      const int64_t first = filter * derivation.kernel_size + derivation.first_phase + phase;
      const float* const derived = derived_dweight + derived_start(out, in, phase);
      for (int64_t tap = 0; tap < derivation.taps; ++tap) {
        Scalars::write(dweight, first + turned(tap) * derivation.period, derived[tap]);
      }
    }
    if (in == 0) sum_bias<Scalars>(out);
  }
};

}  // namespace atrous::training
