// AVX512-BF16, which the avx512 back end uses where the CPU has it.
#define ATROUS_ISA bf16
#define ATROUS_VECTOR_BYTES 64
#include "cpu/simd/patch_access.hpp"
#include "cpu/simd/tile_kernels.hpp"

namespace atrous::cpu::bf16 {
namespace {

/// How to multiply words that are pairs of bfloat16s.
struct PairWords {
  static constexpr int64_t values = 2;

  static Floats repeat(const char* word) { return (Floats)(Bits{} + load<std::uint32_t>(word)); }
  /// With a zero for the second of the pair.
  static Floats repeat_first(const char* word) {
    return (Floats)(Bits{} + load<std::uint16_t>(word));
  }
  static Floats add_product(Floats a, Floats b, Floats sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }
};

[[gnu::flatten]] void narrow(const float* values, int64_t count, void* target) {
  for_each_place_of<DataType::f32>({DataType::f32, 1, count}, [=](auto place) {
    store(static_cast<std::uint16_t*>(target) + place.position,
          _mm512_cvtneps_pbh(place.read({values, 0})));
  });
}

[[gnu::flatten]] void pair_rows(const float* input, const std::int32_t* offsets, int64_t pairs,
                                int64_t positions, float* words, int64_t word_stride) {
  const auto in_turn = (__m512i)(lane_numbers(EachLane{}) * 0x10001 + (int{lanes} << 16));
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const float* const first = input + offsets[2 * pair];
    const float* const second = input + offsets[2 * pair + 1];
    for (int64_t t = 0; t < positions; t += lanes) {
      const auto halves = (__m512i)_mm512_cvtne2ps_pbh(load(second + t), load(first + t));
      store(words + pair * word_stride + t, _mm512_permutexvar_epi16(in_turn, halves));
    }
  }
}

}  // namespace
}  // namespace atrous::cpu::bf16

constinit const atrous::cpu::Bf16Kernels atrous::cpu::avx512_bf16_kernels{
    .conv_tile = bf16::conv_tile<bf16::PairWords>,
    .weight_tile = bf16::weight_tile<bf16::PairWords>,
    .narrow = bf16::narrow,
    .pair_rows = bf16::pair_rows,
};
