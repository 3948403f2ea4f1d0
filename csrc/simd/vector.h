// Vector arithmetic written once, over the few primitives that each instruction set supplies.
#pragma once

#include <utility>

#include GPT2_SIMD_HEADER

// Tile loops must unroll completely, or their accumulators stay in memory.
#define UNROLLED _Pragma("GCC unroll 32")
#define INLINED __attribute__((always_inline)) inline

namespace gpt2 {
namespace {

using Words = uint32_t __attribute__((vector_size(sizeof(Ints))));

constexpr int kPanel = kLanes * kTileVectors;
constexpr float kInfinity = __builtin_inff();

constexpr int round_up(int n, int multiple) { return (n + multiple - 1) / multiple * multiple; }
constexpr int least(int a, int b) { return a < b ? a : b; }

template <class T>
inline T load_as(const void* p) {
  T value;
  __builtin_memcpy(&value, p, sizeof value);
  return value;
}
template <class T>
inline void store_as(void* p, T value) {
  __builtin_memcpy(p, &value, sizeof value);
}
inline Floats load(const float* p) { return load_as<Floats>(p); }
inline void store(float* p, Floats v) { store_as(p, v); }
inline Floats splat(float x) { return x - Floats{}; }
inline Ints splat(int32_t x) { return x + Ints{}; }
inline Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
inline Floats abs(Floats v) { return (Floats)((Ints)v & INT32_MAX); }

using Lanes = std::make_integer_sequence<int, kLanes>;

template <int... I>
inline Ints lane_numbers(std::integer_sequence<int, I...>) {
  return Ints{I...};
}
inline Ints lane_numbers() { return lane_numbers(Lanes{}); }

// Lane i takes the value of lane i ^ Distance.
template <int Distance, class V, int... I>
inline V exchange(V v, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(v, v, (I ^ Distance)...);
#else
  return __builtin_shuffle(v, Ints{(I ^ Distance)...});
#endif
}

template <int Distance = kLanes / 2, class V, class Combine>
inline auto reduce(V v, Combine combine) {
  if constexpr (Distance == 0) {
    return +v[0];
  } else {
    return reduce<Distance / 2>(combine(v, exchange<Distance>(v, Lanes{})), combine);
  }
}
template <class V>
inline auto total(V v) {
  return reduce(v, [](V a, V b) { return a + b; });
}
inline float largest(Floats v) {
  return reduce(v, [](Floats a, Floats b) { return max(a, b); });
}

// Adding this leaves a small number's nearest integer in the low bits of the mantissa.
constexpr float kRounder = 0x1.8p23f;
inline Ints nearest(Floats v) { return (Ints)((Words)(v + kRounder) - (Words)splat(kRounder)); }

// For x up to 88. Within 2e-7 + 2e-8 |x| of its size; exactly 1 at 0, and exactly 0 below -88.
inline Floats exp(Floats x) {
  constexpr float kLog2E = 1.44269504f, kBiased = kRounder + 127;
  x = max(splat(-88.f), x);  // this operand order keeps a NaN
  const Floats exponent = fma(x, splat(kLog2E), splat(kBiased));
  const Floats r = fma(x, splat(kLog2E), kBiased - exponent);
  // The minimax polynomial for 2^r between -1/2 and 1/2.
  Floats p = fma(fma(splat(0.00132647272f), r, splat(0.00967151281f)), r, splat(0.0555073374f));
  p = fma(fma(fma(p, r, splat(0.240222421f)), r, splat(0.693146978f)), r, splat(1.f));
  return p * (Floats)((Words)exponent << 23);
}

// For positive normal x = m * 2^e with m near 1, log m = 2 atanh((m - 1) / (m + 1)).
inline Floats log(Floats x) {
  Ints e = ((Ints)x - 0x3f3504f3) >> 23;
  Floats m = (Floats)((Words)x - ((Words)e << 23));
  Floats s = (m - 1.f) / (m + 1.f), z = s * s;
  Floats p = fma(fma(fma(splat(2.f / 9), z, splat(2.f / 7)), z, splat(2.f / 5)), z, splat(2.f / 3));
  return fma(to_floats(e), splat(0.69314718f), s * fma(p, z, splat(2.f)));
}

// Calls body(std::integral_constant<int, rows>), turning a run-time row count into a template argument.
template <int Most = kTileRows, class Body>
inline void with_rows(int rows, Body body) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace
}  // namespace gpt2
