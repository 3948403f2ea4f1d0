// Weights into panels, and back.
#pragma once

#include "format.h"

namespace gpt2 {
namespace {

// Quantises `depth` weights of kLanes columns into vector `vector` of a block. Overwrites `w`.
template <class T>
void quantise_columns(Floats* w, int depth, char* block, int vector) {
  if constexpr (T::rotated) {
    for (int k = 0; k < depth; k += kRotation) butterflies<kRotation>(w + k);
    for (int k = 0; k < depth; ++k) w[k] *= 1.f / kRotation;  // the inputs' transform is not normalised
  }
  Floats peak{}, squares{};
  for (int k = 0; k < depth; ++k) peak = max(peak, abs(w[k])), squares = fma(w[k], w[k], squares);
  Words scale = ((Words)T::step(peak, squares) + 0xffffu) & 0xffff0000u;  // bf16, rounded up
  char* pair = block + vector / 2 * sizeof(Words);
  store_as(pair, vector % 2 ? load_as<Words>(pair) | scale : scale >> 16);

  constexpr float top = (1 << (T::bits - 1)) - 1;
  Floats inverse = 1.f / (Floats)scale;
  for (int k = 0; k < depth; k += T::per_word) {
    Words word{};
    UNROLLED for (int i = 0; i < T::per_word; ++i) {
      Ints level = nearest(min(max(w[k + i] * inverse, splat(-top - 1)), splat(top))) + T::offset;
      word |= ((Words)level & ((1u << T::bits) - 1)) << T::field_position(i);
    }
    store_as(block + T::scale_bytes + k / T::per_word * kStepBytes + vector * sizeof word, word);
  }
}

void pack(const Matrix& matrix, int panel, const char* source, ptrdiff_t k_stride, ptrdiff_t column_stride,
          int columns) {
  with_format(matrix.format, [&](auto t) {
    using T = decltype(t);
    char* block = matrix.data + panel * matrix.panel_bytes;
    for (int first = 0; first < matrix.depth; first += kDepthBlock, block += T::block_bytes) {
      int real = least(kDepthBlock, matrix.depth - first), depth = round_up(real, kPad);
      for (int vector = 0; vector < kTileVectors; ++vector) {
        Floats w[kDepthBlock];
        int lanes = least(kLanes, columns - vector * kLanes);
        ptrdiff_t at = first * k_stride + vector * kLanes * column_stride;
        if (lanes < kLanes || real < depth) __builtin_memset(w, 0, sizeof w);
        if (lanes == kLanes && column_stride == sizeof(float)) {
          for (int k = 0; k < real; ++k) w[k] = load_as<Floats>(source + at + k * k_stride);
        } else {
          for (int lane = 0; lane < lanes; ++lane, at += column_stride)
            for (int k = 0; k < real; ++k)
              __builtin_memcpy((char*)&w[k] + lane * sizeof(float), source + at + k * k_stride,
                               sizeof(float));
        }
        if constexpr (T::integer) {
          quantise_columns<T>(w, depth, block, vector);
        } else {
          for (int k = 0; k < depth; ++k) store_as(block + k * kStepBytes + vector * sizeof(Floats), w[k]);
        }
      }
    }
  });
}

// Weight k of the kLanes columns in one vector of an f32 or i16 panel.
inline Floats weights_at(const Matrix& matrix, int panel, int vector, int k) {
  const char* start = matrix.data + panel * matrix.panel_bytes;
  if (matrix.format == Format::f32) return load_as<Floats>(start + k * kStepBytes + vector * sizeof(Floats));
  using T = Traits<Format::i16>;
  const char* block = start + k / kDepthBlock * T::block_bytes;
  Words word =
      load_as<Words>(block + T::scale_bytes + k % kDepthBlock / 2 * kStepBytes + vector * sizeof word);
  return to_floats((Ints)(k % 2 ? word : word << 16) >> 16) * weight_scales(block, vector);
}

void unpack(const Matrix& matrix, int panel, Rows out) {
  for (int k = 0; k < matrix.depth; ++k)
    for (int vector = 0; vector < kTileVectors; ++vector)
      store(out.data + k * out.stride + vector * kLanes, weights_at(matrix, panel, vector, k));
}

void column(const Matrix& matrix, int column, float* out) {
  for (int k = 0; k < matrix.depth; ++k)
    out[k] = weights_at(matrix, column / kPanel, column % kPanel / kLanes, k)[column % kLanes];
}

}  // namespace
}  // namespace gpt2
