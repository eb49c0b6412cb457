// A thread's accumulators. Value 4 b + 2 h + e of a fragment is in row `lane / 4 + 8 h` and column
// `8 b + 2 (lane % 4) + e`, with wgmma and mma.sync alike.
#pragma once

namespace atrous::cuda {

/// Applies `change` to this lane's first `Groups` rows.
template <int Groups, int Fragments, int Count, class Change>
__device__ void change_rows(float (&sums)[Fragments][Count], Change change) {
#pragma unroll
  for (int i = 0; i < Fragments * Count; ++i) {
    float& sum = sums[i / Count][i % Count];
    if (const int group = i / Count * 2 + i / 2 % 2; group < Groups) sum = change(sum, group);
  }
}

template <int Fragments, int Count>
__device__ void zero(float (&sums)[Fragments][Count]) {
  change_rows<2 * Fragments>(sums, [](float, int) { return 0.F; });
}

/// Whether all fp16 operands were finite. One that is not spoils a whole row or column, so this
/// adds up one of each. Products of finite ones are too small to overflow.
template <int Count>
__device__ bool had_finite_operands(const float (&sums)[1][Count]) {
  float totals[4] = {sums[0][0] + sums[0][2], sums[0][1], sums[0][4], sums[0][5]};
#pragma unroll
  for (int i = 4; i < Count / 2; ++i) totals[i % 4] += sums[0][i / 2 * 4 + i % 2];
  return isfinite(totals[0] + totals[1] + (totals[2] + totals[3]));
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
