// The jobs of norms that no layer takes in, and of softmax, whose gradient is much like theirs.
#pragma once

#include "norm_math.hpp"
#include "pass.hpp"
#include "training/jobs/items.hpp"

namespace atrous::training {

/// What a norm's forward pass found. With nothing present, it is the identity.
struct SavedNorm {
  const ChannelNorm* table = nullptr;  ///< Statistics that serve a whole channel.

  const pass::Moments* group_moments = nullptr;
  int64_t groups = 1;
  int64_t group_size = 1;

  Signal position_mean{};  ///< These two are f32, with a channel stride of 0.
  Signal position_inv_std{};

  Array gamma{};  ///< The table has its own.

  /// Of the channel, or of the sample's group.
  [[nodiscard]] ATROUS_INLINE int64_t statistics_index(Place place) const {
    if (group_moments == nullptr) return place.channel;
    return place.sample * groups + place.channel / group_size;
  }

  template <class Lanes>
  [[nodiscard]] ATROUS_INLINE ChannelNorm of_row(Place place) const {
    if (table != nullptr) return table[place.channel];
    const pass::Moments moments =
        group_moments == nullptr ? pass::Moments{0, 1} : group_moments[statistics_index(place)];
    return {moments.mean, Lanes::read(gamma, place.channel, 1) * moments.inv_std, 0,
            moments.inv_std};
  }

  /// (x - mean) * inv_std.
  template <class Span, class Values>
  ATROUS_INLINE void standardize(const Span& span, ChannelNorm row, Pack<Values>& x) const {
    if (position_mean.data == nullptr) {
      for_each_in_pack([&](int i) { x.at[i] = (x.at[i] - row.mean) * row.inv_std; });
      return;
    }
    const auto mean = span.read(position_mean, DataType::f32);
    const auto inv_std = span.read(position_inv_std, DataType::f32);
    for_each_in_pack([&](int i) { x.at[i] = (x.at[i] - mean.at[i]) * inv_std.at[i]; });
  }
};

/// Sums dy * standardized x, and dy, along each row. Tap j reads x at t + first + j * dilation.
struct RowSums {
  Extent extent{};
  Signal dy{};
  Signal x{};  ///< Optional.
  int64_t x_length = 0;
  int64_t first = 0;
  int64_t dilation = 1;
  SavedNorm norm{};
  Parts parts{};

  template <class Lanes>
  ATROUS_INLINE void run(Place place) const {
    const ChannelNorm row = norm.of_row<Lanes>(place);
    const int64_t shift = first + place.tap * dilation;
    typename Lanes::Math::Values products{};
    typename Lanes::Math::Values totals{};
    for_each_span<Lanes>(extent, place, [&](auto span) {
      const auto gradients = span.read(dy);
      auto values = span.read(x, extent.type, place.channel, {-shift, x_length - shift});
      norm.standardize(span, row, values);
      for_each_in_pack([&](int i) {
        products += gradients.at[i] * values.at[i];
        totals += gradients.at[i];
      });
    });
    save_sums<Lanes>(parts, extent, place, products, totals);
  }
};

/// With g = gamma * dy, sums g * standardized x, and g, over groups of neighbouring channels. The
/// extent has a channel for each group, and the results' type.
struct ColumnSums {
  Extent extent{};
  int64_t channels = 0;
  int64_t group_size = 0;
  DataType type = DataType::f32;  ///< Of dy and x.
  Signal dy{};
  Signal x{};
  SavedNorm norm{};
  MutableSignal products{};
  MutableSignal totals{};

  template <class Lanes>
  ATROUS_INLINE void run(Place place) const {
    const int64_t first = place.channel * group_size;
    const int64_t end = first + group_size < channels ? first + group_size : channels;
    for_each_span<Lanes>(extent, place, [&](auto span) {
      Pack<typename Lanes::Math::Values> sums[2]{};
      for (int64_t channel = first; channel < end; ++channel) {
        const float gamma = Lanes::read(norm.gamma, channel, 1);
        const auto gradients = span.read(dy, type, channel, {0, extent.length});
        auto values = span.read(x, type, channel, {0, extent.length});
        norm.standardize(span, {0, 1, 0, 1}, values);
        for_each_in_pack([&](int i) {
          sums[0].at[i] += gamma * gradients.at[i] * values.at[i];
          sums[1].at[i] += gamma * gradients.at[i];
        });
      }
      span.write(products, sums[0]);
      span.write(totals, sums[1]);
    });
  }
};

/// dx = addend + scale * dy - correction.first * standardized x - correction.second.
struct NormGradient {
  Extent extent{};
  Signal dy{};
  Signal x{};  ///< These two are absent if the statistics do not depend on x.
  const Sums* corrections = nullptr;
  SavedNorm norm{};
  Signal addend{};
  MutableSignal dx{};

  template <class Lanes>
  ATROUS_INLINE void run(Place place) const {
    const ChannelNorm row = norm.of_row<Lanes>(place);
    const Sums own = corrections == nullptr ? Sums{} : corrections[norm.statistics_index(place)];
    const float factor = own.first * row.inv_std;
    const float mean = corrections == nullptr ? 0 : row.mean;
    for_each_span<Lanes>(extent, place, [&](auto span) {
      const auto gradients = span.read(dy);
      const auto values = span.read(x);
      auto totals = span.read(addend);
      for_each_in_pack([&](int i) {
        totals.at[i] += row.scale * gradients.at[i] - ((values.at[i] - mean) * factor + own.second);
      });
      span.write(dx, totals);
    });
  }
};

/// The gradient of a step over the channels, from its ColumnSums.
struct ColumnGradient {
  enum class Kind : std::uint8_t { norm, softmax, log_softmax };

  Extent extent{};
  Kind kind = Kind::norm;
  Signal dy{};
  Signal kept{};  ///< A norm's input, or a softmax's output.
  SavedNorm norm{};
  Signal products{};  ///< These two are f32, with a channel stride of 0.
  Signal totals{};
  Signal addend{};
  MutableSignal dx{};

  template <class Lanes>
  ATROUS_INLINE void run(Place place) const {
    const ChannelNorm row = norm.of_row<Lanes>(place);
    const float share = 1 / static_cast<float>(extent.channels);
    for_each_span<Lanes>(extent, place, [&](auto span) {
      auto found = span.read(dy);
      auto values = span.read(kept);
      const auto product = span.read(products, DataType::f32);
      const auto total = span.read(totals, DataType::f32);
      if (kind == Kind::norm) {
        norm.standardize(span, row, values);
        const auto inv_std = span.read(norm.position_inv_std, DataType::f32);
        for_each_in_pack([&](int i) {
          const auto shared = (total.at[i] + values.at[i] * product.at[i]) * share;
          found.at[i] = (row.scale * found.at[i] - shared) * inv_std.at[i];
        });
      } else if (kind == Kind::softmax) {
        for_each_in_pack(
            [&](int i) { found.at[i] = values.at[i] * (found.at[i] - product.at[i]); });
      } else {
        for_each_in_pack(
            [&](int i) { found.at[i] -= Lanes::Math::exp(values.at[i]) * total.at[i]; });
      }
      const auto more = span.read(addend);
      for_each_in_pack([&](int i) { found.at[i] += more.at[i]; });
      span.write(dx, found);
    });
  }
};

/// Writes a norm's table, with an item for each channel.
struct PrepareNorm {
  int64_t items = 0;
  LayerWeights weights{};  ///< Whatever it lacks does nothing.
  double eps = 0;
  ChannelNorm* table = nullptr;

  // With batch statistics:
  const double* moments = nullptr;  ///< From `batch_moments`.
  int64_t count = 0;
  MutableArray running_mean{};
  MutableArray running_var{};
  double momentum = 0;
  const int64_t* batches_tracked = nullptr;  ///< If present, the average is over these.

  template <class Scalars>
  ATROUS_INLINE void run(int64_t channel) const {
    const bool is_batch = moments != nullptr;
    const double mean =
        is_batch ? moments[channel] : Scalars::read(weights.running_mean, channel, 0);
    const double variance =
        is_batch ? moments[items + channel] : Scalars::read(weights.running_var, channel, 1);
    table[channel] =
        make_channel_norm(mean, variance, eps, Scalars::read(weights.gamma, channel, 1),
                          Scalars::read(weights.beta, channel, 0));
    if (running_mean.data == nullptr) return;
    const double share =
        batches_tracked == nullptr ? momentum : 1 / static_cast<double>(*batches_tracked);
    const auto update = [&](MutableArray running, double value) {
      Scalars::write(running, channel,
                     running_average(Scalars::read(running, channel, 0), value, share));
    };
    update(running_mean, mean);
    update(running_var, unbiased(variance, count));
  }
};

struct CountBatch {
  static constexpr int64_t items = 1;
  int64_t* batches_tracked = nullptr;

  template <class Scalars>
  ATROUS_INLINE void run(int64_t /*item*/) const {
    ++*batches_tracked;
  }
};

/// Lays out positions' moments for SavedNorm.
struct SplitMoments {
  int64_t items = 0;
  const pass::Moments* moments = nullptr;
  float* means = nullptr;
  float* inv_stds = nullptr;

  template <class Scalars>
  ATROUS_INLINE void run(int64_t item) const {
    means[item] = moments[item].mean;
    inv_stds[item] = moments[item].inv_std;
  }
};

/// Turns RowSums' parts into NormGradient's corrections. An item is a channel, or a sample's group.
struct SumCorrections {
  int64_t items = 0;
  int64_t terms = 0;
  Extent extent{};
  const Sums* parts = nullptr;
  SavedNorm norm{};
  Sums* corrections = nullptr;

  template <class Scalars>
  [[nodiscard]] ATROUS_INLINE Totals term(int64_t item, int64_t index) const {
    if (norm.table != nullptr) return scaled(parts[item * terms + index], norm.table[item].scale);
    const int64_t segments = extent.row_segments();
    const int64_t channel = item % norm.groups * norm.group_size + index / segments;
    const int64_t row = channel * extent.batch + item / norm.groups;
    return scaled(parts[row * segments + index % segments],
                  Scalars::read(norm.gamma, channel, 1) * norm.group_moments[item].inv_std);
  }

  template <class Scalars>
  ATROUS_INLINE void finish(int64_t item, Totals totals) const {
    const int64_t rows = terms / extent.row_segments();
    const auto count = static_cast<double>(rows * extent.length);
    corrections[item] = {static_cast<float>(totals.first / count),
                         static_cast<float>(totals.second / count)};
  }
};

}  // namespace atrous::training
