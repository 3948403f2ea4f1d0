// AVX2 with FMA.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace gpt2 {
namespace {

constexpr int kLanes = 8;
constexpr int kTileVectors = 2, kTileRows = 6;  // 12 of 16 registers accumulate
constexpr int kByteOffset = 0;
constexpr bool kSpareAdders = false;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
inline __m128i shorts(Ints v) {
  return _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
}
inline void store(int16_t* p, Ints v) { _mm_storeu_si128((__m128i*)p, shorts(v)); }
inline void store(int8_t* p, Ints v) { _mm_storel_epi64((__m128i*)p, _mm_packs_epi16(shorts(v), __m128i{})); }
inline Floats sqrt(Floats v) { return _mm256_sqrt_ps(v); }

inline Floats dot_floats(Floats sum, Floats w, Floats x) { return fma(w, x, sum); }
inline Ints dot_shorts(Ints sum, Ints w, Ints x) {
  return sum + (Ints)_mm256_madd_epi16((__m256i)w, (__m256i)x);
}
// Moving the weight's sign to the input keeps each pair of products inside 16 bits.
inline Ints dot_bytes(Ints sum, Ints w, Ints x) {
  __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w), _mm256_sign_epi8((__m256i)x, (__m256i)w));
  return dot_shorts(sum, (Ints)pairs, (Ints)_mm256_set1_epi16(1));
}

}  // namespace
}  // namespace gpt2
