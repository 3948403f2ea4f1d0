// The number formats of a packed matrix.
//
// A panel is a run of depth blocks. A block is a header and then steps, each of one 32-bit word per column
// with the next 1, 2, 4 or 8 weights of it. A scaled format's header has one bf16 scale per column, two to a
// word. A paired format's has, after that, the word that each column's sum starts from.
//
// Pairing puts idle adders to work. The first two steps of every three share one multiplication, by
// Winograd's identity:  x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1.
// The last two terms are summed beforehand, once per row and once per column. In integers this is exact. In
// floats it rounds like a plain sum if x and w are of one size, so both are scaled by powers of two.
#pragma once

#include "../simd/vector.h"
#include "kernels.h"

namespace gpt2 {
namespace {

constexpr int kStepBytes = kPanel * 4;
constexpr int kRotation = 64;

template <Format F, bool MayPair = kSpareAdders>
struct Traits {
  static constexpr Format format = F;
  static constexpr bool integer = F != Format::f32;
  static constexpr bool rotated = F == Format::i8 || F == Format::i4;
  static constexpr bool paired = MayPair && !rotated;  // bytes have no bit to spare for a sum
  static constexpr bool scaled = integer || paired;
  static constexpr int bits = 32 >> int(F);
  static constexpr int per_word = 32 / bits;
  static constexpr int offset = rotated ? kByteOffset : 0;
  static constexpr int scale_bytes = scaled ? kPanel * 2 : 0;
  static constexpr int header_bytes = scale_bytes + (paired ? kStepBytes : 0);
  static constexpr int block_bytes = header_bytes + kDepthBlock / per_word * kStepBytes;
  static constexpr int tile_rows = paired ? kTileRows * 2 / 3 : kTileRows;  // pairing takes more registers
  using Input = std::conditional_t<rotated, int8_t, std::conditional_t<integer, int16_t, float>>;
  using Word = std::conditional_t<integer, int32_t, float>;
  using Sum = std::conditional_t<integer, Ints, Floats>;

  // Low nibbles hold weights 0-3 of a word and high nibbles 4-7. Either half is read as the tops of bytes.
  static constexpr int field_position(int i) { return F == Format::i4 ? i % 4 * 8 + i / 4 * 4 : i * bits; }

  // The unit of a block with this largest magnitude and sum of squares.
  static Floats unit(Floats peak, Floats squares) {
    const Floats norm = sqrt(squares);
    Floats size;
    if constexpr (F == Format::f32) {  // the peak's bounds matter where the squares leave the range of floats
      size = (Floats)((Ints)min(max(norm, peak), peak * 16) & 0x7f800000);
    } else if constexpr (F == Format::i16) {  // two vectors of norm 46,000 cannot overflow an int32 sum
      size = max(peak * (1.f / (paired ? 16383 : 32767)), norm * (1.f / 46000));
    } else if constexpr (F == Format::i8) {
      size = peak * (1.f / 127);
    } else {
      size = norm * 0.03f;  // least error for 128 normal values; clips the tails
    }
    return max(splat(0x1p-100f), size);
  }

  static Sum dot(Sum sum, Sum w, Sum x) {
    if constexpr (!integer) {
      return dot_floats(sum, w, x);
    } else {
      return rotated ? dot_bytes(sum, w, x) : dot_shorts(sum, w, x);
    }
  }

  // Field by field, for the formats that pair.
  static Sum add(Sum w, Sum x) {
    using Shorts = uint16_t __attribute__((vector_size(sizeof(Ints))));
    return integer ? (Sum)((Shorts)w + (Shorts)x) : w + x;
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
    return size_t(blocks) * t.header_bytes + size_t(padded / t.per_word) * kStepBytes;
  });
}

}  // namespace
}  // namespace gpt2
