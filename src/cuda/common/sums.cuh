// A thread's accumulators. Value 4 b + 2 h + e of a fragment is in row `lane / 4 + 8 h` and column
// `8 b + 2 (lane % 4) + e`, with wgmma and mma.sync alike.
#pragma once

namespace atrous::cuda {

/// Sets each of this lane's first `Groups` rows to its own value.
template <int Fragments, int Count, int Groups>
__device__ void start_rows(float (&sums)[Fragments][Count], const float (&values)[Groups]) {
#pragma unroll
  for (int i = 0; i < Fragments * Count; ++i) {
    if (const int group = i / Count * 2 + i / 2 % 2; group < Groups)
      sums[i / Count][i % Count] = values[group];
  }
}

template <int Fragments, int Count>
__device__ void zero(float (&sums)[Fragments][Count]) {
  const float zeros[2 * Fragments] = {};
  start_rows(sums, zeros);
}

/// Tensor cores truncate as they accumulate. For fp32 accuracy, each stage starts from zero and its
/// result is added here, with rounding.
template <int Fragments, int Count>
__device__ void add(const float (&sums)[Fragments][Count], float (&totals)[Fragments][Count]) {
#pragma unroll
  for (int i = 0; i < Fragments * Count; ++i)
    totals[i / Count][i % Count] += sums[i / Count][i % Count];
}

}  // namespace atrous::cuda
