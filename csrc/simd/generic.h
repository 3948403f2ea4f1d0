// Any little-endian CPU, on whatever 128-bit vectors the compiler has for it.
#pragma once

#include <cstdint>

namespace gpt2 {
namespace {

constexpr int kLanes = 4;
constexpr int kTileVectors = 4, kTileRows = 2;
constexpr int kByteOffset = 0;
constexpr bool kSpareAdders = false;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }
inline bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
template <class Narrow>
inline void store(Narrow* p, Ints v) {
  for (int i = 0; i < kLanes; ++i) p[i] = v[i];
}
inline Floats sqrt(Floats v) {
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

// Each lane is a word of `Bits`-bit signed fields.
template <int Bits>
inline Ints dot_fields(Ints sum, Ints w, Ints x) {
  using Words = uint32_t __attribute__((vector_size(16)));
  for (int up = 0; up < 32; up += Bits)
    sum += ((Ints)((Words)w << up) >> (32 - Bits)) * ((Ints)((Words)x << up) >> (32 - Bits));
  return sum;
}
inline Floats dot_floats(Floats sum, Floats w, Floats x) { return fma(w, x, sum); }
inline Ints dot_bytes(Ints sum, Ints w, Ints x) { return dot_fields<8>(sum, w, x); }
inline Ints dot_shorts(Ints sum, Ints w, Ints x) { return dot_fields<16>(sum, w, x); }

}  // namespace
}  // namespace gpt2
