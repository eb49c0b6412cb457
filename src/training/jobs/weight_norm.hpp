#pragma once

#include "training/jobs/segment.hpp"

namespace atrous::training {

/// weight = magnitude * direction / |direction| for each row of several tensors, or the gradients
/// of that. The extent has a channel for each row of all of them, and one position.
struct NormalizeWeights {
  /// As many as a kernel's parameters hold.
  static constexpr int max_tensors = 64;

  struct Tensor {
    const void* magnitudes;
    const void* directions;
    const void* dweights;  ///< Null for the forward pass.
    void* results;         ///< The weights, or the directions' gradients.
    void* dmagnitudes;
    int64_t row_length;
    int end_row;  ///< Counting the rows of those before it.
    DataType type;
  };

  Extent extent{};
  int count = 0;
  Tensor tensors[max_tensors];

  template <class Lanes>
  ATROUS_INLINE void run(Place place) const {
    using Values = typename Lanes::Math::Values;
    int index = 0;
    while (tensors[index].end_row <= place.channel) ++index;
    const Tensor& tensor = tensors[index];
    const int64_t row = place.channel - (index == 0 ? 0 : tensors[index - 1].end_row);
    const Extent rows{1, 1, tensor.row_length, tensor.type};
    const Signal directions{tensor.directions, 0, rows.length};
    const Signal dweights{tensor.dweights, 0, rows.length};
    const auto along_row = [&](auto body) {
      for (int64_t segment = 0; segment < rows.row_segments(); ++segment) {
        for_each_span<Lanes>(rows, {0, row, 0, segment}, body);
      }
    };

    Values squares{};
    Values products{};
    along_row([&](auto span) {
      const auto direction = span.read(directions);
      const auto dweight = span.read(dweights);
      for_each_in_pack([&](int i) {
        squares += direction.at[i] * direction.at[i];
        products += direction.at[i] * dweight.at[i];
      });
    });
    const float norm = __builtin_sqrtf(Lanes::sum(squares));
    const float dmagnitude = Lanes::sum(products) / norm;
    const float gain = Lanes::read({tensor.magnitudes, tensor.type}, row, 0) / norm;
    const float direction_gain = dweights.data == nullptr ? gain : -gain * dmagnitude / norm;
    along_row([&](auto span) {
      auto result = span.read(directions);
      const auto dweight = span.read(dweights);
      for_each_in_pack([&](int i) {
        result.at[i] *= direction_gain;
        if (dweights.data != nullptr) result.at[i] += gain * dweight.at[i];
      });
      span.write({tensor.results, 0, rows.length}, result);
    });
    const Extent one_value{1, 1, 1, tensor.type};
    Span<Lanes>{one_value, 0, row, 0}.write({tensor.dmagnitudes, 0, 1}, {{Values{} + dmagnitude}});
  }
};

}  // namespace atrous::training
