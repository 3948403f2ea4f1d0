// AArch64 NEON with the dot-product extension.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace gpt2 {
namespace {

constexpr int kLanes = 4;
constexpr int kTileVectors = 4, kTileRows = 5;  // 20 of 32 registers accumulate
constexpr int kByteOffset = 0;
constexpr bool kSpareAdders = false;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }
inline bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask); }
inline void store(int16_t* p, Ints v) { vst1_s16(p, vmovn_s32(v)); }
inline void store(int8_t* p, Ints v) {
  const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(v), int16x4_t{}));
  __builtin_memcpy(p, &bytes, kLanes);
}
inline Floats sqrt(Floats v) { return vsqrtq_f32(v); }

inline Floats dot_floats(Floats sum, Floats w, Floats x) { return fma(w, x, sum); }
inline Ints dot_bytes(Ints sum, Ints w, Ints x) { return vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x); }
inline Ints dot_shorts(Ints sum, Ints w, Ints x) {
  int16x8_t a = (int16x8_t)w, b = (int16x8_t)x;
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

}  // namespace
}  // namespace gpt2
