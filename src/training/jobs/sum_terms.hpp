#pragma once

#include "training/jobs/segment.hpp"

namespace atrous::training {

/// Adds up tensors that each cover part of the result. With none, it writes zeros. The result may
/// be one of them.
struct SumTerms {
  static constexpr int max_terms = 4;

  struct Term {
    Signal signal;
    Interval channels;
    Interval positions;
  };

  Extent extent{};
  int count = 0;
  Term terms[max_terms]{};
  float factor = 1;
  MutableSignal result{};

  template <class Lanes>
  ATROUS_INLINE void run(Place place) const {
    for_each_span<Lanes>(extent, place, [&](auto span) {
      Pack<typename Lanes::Math::Values> totals{};
      for (int index = 0; index < count; ++index) {
        const auto& [signal, channels, positions] = terms[index];
        if (place.channel < channels.first || place.channel >= channels.end) continue;
        const auto values =
            span.read(signal, extent.type, place.channel - channels.first, positions);
        for_each_in_pack([&](int i) { totals.at[i] += factor * values.at[i]; });
      }
      span.write(result, totals);
    });
  }
};

}  // namespace atrous::training
