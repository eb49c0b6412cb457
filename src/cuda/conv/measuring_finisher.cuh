#pragma once

#include "cuda/conv/finishers.cuh"
#include "layer_links.hpp"

namespace atrous::cuda {

/// output = result + bias + residual. On the way it sums the output and its squares over each piece
/// of each channel, for the next norm.
template <class T>
struct MeasuringFinisher {
  static constexpr bool is_gradient = false;
  static constexpr int side_count = 1;
  MutableSignal output;
  Signal sides[side_count];  // The residual.
  Array bias;
  MeasuredSums measured;

  __host__ __device__ static constexpr bool is_plain() { return true; }
  __device__ static constexpr bool stores() { return true; }

  struct Row {
    /// The variance cancels where values are alike. A float sums a lane's bf16 squares exactly
    /// then.
    using Sum = std::conditional_t<std::is_same_v<T, __nv_bfloat16>, float, double>;
    Sum values = 0;
    Sum squares = 0;

    __device__ void load(const MeasuringFinisher& /*finisher*/, int /*channel*/, bool /*exists*/) {
      *this = {};
    }

    template <bool Plain, int Count>
    __device__ void finish(const MeasuringFinisher& /*finisher*/, Words (&chunks)[Count],
                           const Words (*sides)[side_count], const bool (&exist)[Count]) {
      add_residual<T>(chunks, sides);
#pragma unroll
      for (int c = 0; c < Count; ++c) {
#pragma unroll
        for (int i = 0; i < chunk_elements<T>; ++i) {
          const Sum value = exist[c] ? element_of<T>(chunks[c], i) : 0;
          values += value;
          squares = fma(value, value, squares);
        }
      }
    }

    /// Even lanes total the values and odd ones the squares, which halves the shuffles.
    __device__ void end(const MeasuringFinisher& finisher, int channel, int piece,
                        bool exists) const {
      const bool is_odd = lane_index() % 2 == 1;
      const double given = __shfl_xor_sync(all_lanes, is_odd ? values : squares, 1);
      const double total = sum_over_lanes<2, 8>(given + (is_odd ? squares : values));
      if (!exists || lane_index() % 8 > 1) return;
      MomentSums& sums =
          finisher.measured.data[std::int64_t{channel} * finisher.measured.parts + piece];
      *(is_odd ? &sums.squares : &sums.values) = total;
    }
  };
};

}  // namespace atrous::cuda
