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

  template <class Scalars>
  ATROUS_INLINE void run(int64_t item) const {
    const int64_t inputs = derivation.in_channels;
    const int64_t outputs = derivation.out_channels;
    const int64_t phases = derivation.phases;
    const int64_t taps = derivation.taps;
    const bool is_transposed = derivation.is_transposed;
    const int64_t out = item / inputs;
    const int64_t in = item % inputs;
    const int64_t filter = is_transposed ? in * outputs + out : item;
    for (int64_t phase = 0; dweight.data != nullptr && phase < phases; ++phase) {
      const int64_t derived = is_transposed ? (phase * outputs + out) * inputs + in
                                            : (out * phases + phase) * inputs + in;
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t source = (is_transposed ? taps - 1 - tap : tap) * derivation.period +
                               derivation.first_phase + phase;
        Scalars::write(dweight, filter * derivation.kernel_size + source,
                       derived_dweight[derived * taps + tap]);
      }
    }
    if (in != 0 || dbias.data == nullptr) return;
    double total = adds_to_dbias ? Scalars::read(dbias, out, 0) : 0;
    for (int64_t phase = 0; phase < (is_transposed ? phases : 1); ++phase) {
      total += derived_dbias[phase * outputs + out];
    }
    Scalars::write(dbias, out, total);
  }
};

}  // namespace atrous::training
