// AVX-512 F, BW, DQ and VL, with VNNI where the build enables it.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace gpt2 {
namespace {

constexpr int kLanes = 16;
constexpr int kTileVectors = 2, kTileRows = 12;  // 24 of 32 registers accumulate
#ifdef GPT2_SPARE_ADDERS
constexpr bool kSpareAdders = true;  // additions run beside multiplications, in pipes of their own
#else
constexpr bool kSpareAdders = false;
#endif

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
inline void store(int16_t* p, Ints v) { _mm256_storeu_si256((__m256i*)p, _mm512_cvtepi32_epi16((__m512i)v)); }
inline void store(int8_t* p, Ints v) { _mm_storeu_si128((__m128i*)p, _mm512_cvtepi32_epi8((__m512i)v)); }
inline Floats sqrt(Floats v) { return _mm512_sqrt_ps(v); }

// The dot products are assembly, because GCC copies accumulators to spare registers around the intrinsics.
inline Floats dot_floats(Floats sum, Floats w, Floats x) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
}

#ifdef __AVX512VNNI__
constexpr int kByteOffset = 128;  // the instruction wants its weights unsigned

inline Ints dot_bytes(Ints sum, Ints w, Ints x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
}
inline Ints dot_shorts(Ints sum, Ints w, Ints x) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
}
#else
constexpr int kByteOffset = 0;

inline Ints dot_shorts(Ints sum, Ints w, Ints x) {
  return sum + (Ints)_mm512_madd_epi16((__m512i)w, (__m512i)x);
}
// Moving the weight's sign to the input keeps each pair of products inside 16 bits.
inline Ints dot_bytes(Ints sum, Ints w, Ints x) {
  __m512i flipped = _mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)w), __m512i{}, (__m512i)x);
  __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)w), flipped);
  return dot_shorts(sum, (Ints)pairs, (Ints)_mm512_set1_epi16(1));
}
#endif

}  // namespace
}  // namespace gpt2
