// The number formats of a packed matrix.
//
// A panel is a run of depth blocks. An integer block starts with one bf16 scale per column, two to a word.
// Then come its steps: each holds one 32-bit word per column, with the next 1, 2, 4 or 8 weights of it.
#pragma once

#include "../simd/vector.h"
#include "kernels.h"

namespace gpt2 {
namespace {

constexpr int kStepBytes = kPanel * 4;
constexpr int kRotation = 64;

template <Format F>
struct Traits {
  static constexpr Format format = F;
  static constexpr bool integer = F != Format::f32;
  static constexpr bool rotated = F == Format::i8 || F == Format::i4;
  static constexpr int bits = 32 >> int(F);
  static constexpr int per_word = 32 / bits;
  static constexpr int offset = F == Format::i8 ? kByteOffset : F == Format::i4 ? 8 : 0;
  static constexpr int scale_bytes = integer ? kPanel * 2 : 0;
  static constexpr int block_bytes = scale_bytes + kDepthBlock / per_word * kStepBytes;
  using Input = std::conditional_t<rotated, int8_t, std::conditional_t<integer, int16_t, float>>;

  // Low nibbles hold weights 0-3 of a word and high nibbles 4-7, so that a mask turns either half into bytes.
  static constexpr int field_position(int i) { return F == Format::i4 ? i % 4 * 8 + i / 4 * 4 : i * bits; }

  // The quantisation step for a block with this largest magnitude and sum of squares.
  static Floats step(Floats peak, Floats squares) {
    const Floats norm = sqrt(squares);
    // Two vectors of norm 46,000 cannot overflow an int32 sum.
    Floats size = F == Format::i16  ? max(peak * (1.f / 32767), norm * (1.f / 46000))
                  : F == Format::i8 ? peak * (1.f / 127)
                                    : norm * 0.03f;  // least error for 128 normal values; clips the tails
    return max(splat(1e-30f), size);
  }
};

template <class Body>
inline auto with_format(Format format, Body body) {
  if (format == Format::f32) return body(Traits<Format::f32>{});
  if (format == Format::i16) return body(Traits<Format::i16>{});
  if (format == Format::i8) return body(Traits<Format::i8>{});
  return body(Traits<Format::i4>{});
}

inline Floats weight_scales(const char* block, int vector) {
  Words pair = load_as<Words>(block + vector / 2 * sizeof(Words));
  return (Floats)(vector % 2 ? pair & 0xffff0000u : pair << 16);
}

// The unnormalised Hadamard transform across `Count` vectors, lane by lane.
template <int Count>
inline void butterflies(Floats* v) {
  UNROLLED for (int distance = 1; distance < Count; distance *= 2) {
    UNROLLED for (int i = 0; i < Count; ++i) {
      if (i & distance) continue;
      Floats a = v[i], b = v[i + distance];
      v[i] = a + b, v[i + distance] = a - b;
    }
  }
}

size_t panel_bytes(Format format, int depth) {
  return with_format(format, [&](auto t) {
    int padded = round_up(depth, kPad), blocks = (padded + kDepthBlock - 1) / kDepthBlock;
    return size_t(blocks) * t.scale_bytes + size_t(padded / t.per_word) * kStepBytes;
  });
}

}  // namespace
}  // namespace gpt2
