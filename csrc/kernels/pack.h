// Weights into panels, and back.
#pragma once

#include "format.h"

namespace gpt2 {
namespace {

// Of kLanes vectors: swaps the off-diagonal corners of ever larger squares.
template <int Distance = 1>
INLINED void transpose(Floats* v) {
  const Ints right = (lane_numbers() & Distance) != 0;
  UNROLLED for (int i = 0; i < kLanes; ++i) {
    if (i & Distance) continue;
    const Floats upper = v[i], lower = v[i + Distance];
    v[i] = right ? exchange<Distance>(lower, Lanes{}) : upper;
    v[i + Distance] = right ? lower : exchange<Distance>(upper, Lanes{});
  }
  if constexpr (2 * Distance < kLanes) transpose<2 * Distance>(v);
}

// Writes the scales of kLanes columns to vector `vector` of a block, and returns their inverses.
template <class T>
Floats write_scales(const Floats* w, int depth, char* block, int vector) {
  Floats peak{}, squares{};
  for (int k = 0; k < depth; ++k) peak = max(peak, abs(w[k])), squares = fma(w[k], w[k], squares);
  const Floats unit = (Floats)(((Words)T::unit(peak, squares) + 0xffffu) & 0xffff0000u);  // bf16, rounded up
  const Words scale = (Words)(T::format == Format::i4 ? unit / 16 : unit);
  char* pair = block + vector / 2 * sizeof(Words);
  store_as(pair, vector % 2 ? load_as<Words>(pair) | scale : scale >> 16);
  return 1.f / unit;
}

// One step's weights as a word for each column.
template <class T>
inline typename T::Sum encode(const Floats* w, Floats inverse) {
  if constexpr (T::integer) {
    constexpr float top = (1 << (T::bits - 1)) - 1;
    constexpr int offset = T::format == Format::i4 ? T::offset / 16 : T::offset;
    Words word{};
    UNROLLED for (int i = 0; i < T::per_word; ++i) {
      Ints level = nearest(min(max(w[i] * inverse, splat(-top - 1)), splat(top))) + offset;
      word |= ((Words)level & ((1u << T::bits) - 1)) << T::field_position(i);
    }
    return (Ints)word;
  } else {
    return *w * inverse;
  }
}

// Writes `depth` weights of kLanes columns to vector `vector` of a block. Overwrites `w`.
template <class T>
void write_columns(Floats* w, int depth, char* block, int vector) {
  using Sum = typename T::Sum;
  if constexpr (T::rotated) {
    for (int k = 0; k < depth; k += kRotation) butterflies<kRotation>(w + k);
    for (int k = 0; k < depth; ++k) w[k] *= 1.f / kRotation;  // the inputs' transform is not normalised
  }
  const Floats inverse = T::scaled ? write_scales<T>(w, depth, block, vector) : splat(1.f);
  const int steps = depth / T::per_word;
  auto word = [&](int step) { return block + T::header_bytes + step * kStepBytes + vector * sizeof(Sum); };
  for (int step = 0; step < steps; ++step) store_as(word(step), encode<T>(w + step * T::per_word, inverse));
  if constexpr (T::paired) {
    Sum pairs{};
    for (int step = 0; step + 3 <= steps; step += 3)
      pairs = T::dot(pairs, load_as<Sum>(word(step)), load_as<Sum>(word(step + 1)));
    store_as(block + T::scale_bytes + vector * sizeof(Sum), -pairs);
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
        } else if (lanes == kLanes && k_stride == sizeof(float) && real % kLanes == 0) {
          for (int k = 0; k < real; k += kLanes) {
            Floats square[kLanes];
            UNROLLED for (int lane = 0; lane < kLanes; ++lane) square[lane] =
                load_as<Floats>(source + at + lane * column_stride + k * k_stride);
            transpose(square);
            UNROLLED for (int i = 0; i < kLanes; ++i) w[k + i] = square[i];
          }
        } else {
          for (int lane = 0; lane < lanes; ++lane, at += column_stride)
            for (int k = 0; k < real; ++k)
              __builtin_memcpy((char*)&w[k] + lane * sizeof(float), source + at + k * k_stride,
                               sizeof(float));
        }
        write_columns<T>(w, depth, block, vector);
      }
    }
  });
}

// Weight k of the kLanes columns in one vector of an f32 or i16 panel.
template <class T>
inline Floats weights_at(const Matrix& matrix, int panel, int vector, int k) {
  const char* block = matrix.data + panel * matrix.panel_bytes + k / kDepthBlock * T::block_bytes;
  const Words word = load_as<Words>(block + T::header_bytes + k % kDepthBlock / T::per_word * kStepBytes +
                                    vector * sizeof word);
  const Floats weights = T::integer ? to_floats((Ints)(k % 2 ? word : word << 16) >> 16) : (Floats)word;
  return T::scaled ? weights * weight_scales(block, vector) : weights;
}

void unpack(const Matrix& matrix, int panel, Rows out) {
  with_format(matrix.format, [&](auto t) {
    for (int k = 0; k < matrix.depth; ++k)
      for (int vector = 0; vector < kTileVectors; ++vector)
        store(out.data + k * out.stride + vector * kLanes, weights_at<decltype(t)>(matrix, panel, vector, k));
  });
}

void column(const Matrix& matrix, int column, float* out) {
  with_format(matrix.format, [&](auto t) {
    for (int k = 0; k < matrix.depth; ++k)
      out[k] = weights_at<decltype(t)>(matrix, column / kPanel, column % kPanel / kLanes, k)[column % kLanes];
  });
}

}  // namespace
}  // namespace gpt2
