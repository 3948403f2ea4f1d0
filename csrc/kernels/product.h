// The matrix product, for every format and any number of rows.
//
// Each output is summed in one order, along the depth and block by block, whichever tile its row falls in.
// That is what makes a row's result independent of the rest of the batch.
#pragma once

#include "format.h"

namespace gpt2 {
namespace {

// Far enough ahead to hide the memory's latency, near enough to stay in the first-level cache.
constexpr int kPrefetchBytes = 8192;

// Walks ahead of the weights. The tiles that share a block share its prefetching too, so that the memory
// stays busy for as long as the multipliers do.
struct Prefetcher {
  const char* next;
  int pace;  // bytes per step

  // Pairing leaves no slot free for a needless prefetch, and where many tiles share a block each needs only
  // a line or two. Past four lines, a test would cost as much as it saves.
  template <int Steps>
  void advance() {
    UNROLLED for (int line = 0; line < Steps * kStepBytes; line += 64) {
      if (Steps > 1 && line && line < 4 * 64 && line >= Steps * pace) break;
      __builtin_prefetch(next + line);
    }
    next += Steps * pace;
  }
};

// sums[Rows, kPanel] += operand[at .. at + Rows] @ block
template <class T, int Rows>
INLINED void multiply_tile(const char* block, int steps, const Operand& operand, size_t at, float* sums,
                           Prefetcher ahead) {
  using Sum = typename T::Sum;
  using Word = typename T::Word;
  constexpr int kInputWords = kDepthBlock * sizeof(typename T::Input) / sizeof(Word);
  constexpr int kParts = T::format == Format::i4 ? 2 : 1;  // a word of nibbles is two words of bytes
  const Word* x = (const Word*)operand.values + at * kInputWords;
  const Sum* weights = (const Sum*)(block + T::header_bytes);
  auto input = [&](int r, int word) { return splat(x[r * kInputWords + word]); };

  Sum sum[Rows][kTileVectors];
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int v = 0; v < kTileVectors; ++v) {
      sum[r][v] = T::paired || T::offset ? (Sum)splat(operand.starts[at + r]) : Sum{};
      if constexpr (T::paired) sum[r][v] += load_as<Sum>(weights - kTileVectors + v);
    }
  }
  if constexpr (T::paired) {
    for (; steps >= 3; steps -= 3, weights += 3 * kTileVectors, x += 3) {
      ahead.advance<3>();
      Sum w[3][kTileVectors];
      UNROLLED for (int step = 0; step < 3; ++step) {
        UNROLLED for (int v = 0; v < kTileVectors; ++v) w[step][v] =
            load_as<Sum>(weights + step * kTileVectors + v);
      }
      UNROLLED for (int r = 0; r < Rows; ++r) {
        const Sum x0 = input(r, 0), x1 = input(r, 1);
        UNROLLED for (int v = 0; v < kTileVectors; ++v) sum[r][v] =
            T::dot(sum[r][v], T::add(w[1][v], x0), T::add(w[0][v], x1));
        const Sum x2 = input(r, 2);
        UNROLLED for (int v = 0; v < kTileVectors; ++v) sum[r][v] = T::dot(sum[r][v], w[2][v], x2);
      }
    }
  }
  // No block's steps are a multiple of three.
  do {
    ahead.advance<1>();
    UNROLLED for (int part = 0; part < kParts; ++part) {
      Sum w[kTileVectors];
      UNROLLED for (int v = 0; v < kTileVectors; ++v) {
        w[v] = load_as<Sum>(weights + v);
        if constexpr (T::format == Format::i4) w[v] = (Sum)(((Words)w[v] << (part ? 0 : 4)) & 0xf0f0f0f0u);
      }
      UNROLLED for (int r = 0; r < Rows; ++r) {
        const Sum word = input(r, part);
        UNROLLED for (int v = 0; v < kTileVectors; ++v) sum[r][v] = T::dot(sum[r][v], w[v], word);
      }
    }
    weights += kTileVectors, x += kParts;
  } while (--steps);

  const float* input_scales = operand.scales + at;
  UNROLLED for (int v = 0; v < kTileVectors; ++v) {
    Floats scales = T::scaled ? weight_scales(block, v) : Floats{};
    UNROLLED for (int r = 0; r < Rows; ++r) {
      float* out = sums + r * kPanel + v * kLanes;
      const Floats part = __builtin_convertvector(sum[r][v], Floats);
      store(out, T::scaled ? fma(part, scales * input_scales[r], load(out)) : part + load(out));
    }
  }
}

// sums[rows, kPanel] += operand[first_row .. first_row + rows] @ panel, in tiles of Height or Height + 1
// rows.
template <class T, int Height>
__attribute__((noinline)) void multiply_panel(const char* block, int depth, const Operand operand,
                                              int first_row, int rows, int tiles, float* sums) {
  const int taller_rows = (rows - tiles * Height) * (Height + 1);
  const int pace = (T::block_bytes * T::per_word / kDepthBlock + tiles - 1) / tiles;
  const int lead = kPrefetchBytes + (tiles > 1) * T::block_bytes;
  for (size_t at = first_row; depth > 0; depth -= kDepthBlock, at += operand.rows, block += T::block_bytes) {
    const int steps = least(depth, kDepthBlock) / T::per_word;
    Prefetcher ahead{block + lead, pace};
    int row = 0;
    if constexpr (2 * Height >= T::tile_rows && Height < T::tile_rows) {
      for (; row < taller_rows; row += Height + 1, ahead.next += steps * pace)
        multiply_tile<T, Height + 1>(block, steps, operand, at + row, sums + row * kPanel, ahead);
    }
    for (; row < rows; row += Height, ahead.next += steps * pace)
      multiply_tile<T, Height>(block, steps, operand, at + row, sums + row * kPanel, ahead);
  }
}

// 0.5 (1 + tanh u) is the logistic function of 2u.
inline Floats gelu_tanh(Floats x) {
  const Floats minus_2u = x * fma(x * x, splat(-2 * 0.7978845608f * 0.044715f), splat(-2 * 0.7978845608f));
  return x / (1.f + exp(min(splat(80.f), minus_2u)));
}

// The normal tail by Abramowitz and Stegun's formula 7.1.26, good to 1e-7.
inline Floats gelu_erf(Floats x) {
  Floats t = 1.f / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1.f));
  Floats p = fma(fma(splat(1.061405429f), t, splat(-1.453152027f)), t, splat(1.421413741f));
  p = fma(fma(p, t, splat(-0.284496736f)), t, splat(0.254829592f));
  Floats tail = 0.5f * p * t * exp(-0.5f * x * x);
  return x * (x < 0.f ? tail : 1.f - tail);
}

void product(const Dense& dense, const Operand& operand, int first_row, int rows, int panel, Finish finish,
             Rows out) {
  const Matrix& matrix = dense.matrix;
  alignas(64) float sums[kMaxRows * kPanel];
  for (int r = 0; r < rows; ++r) {
    UNROLLED for (int c = 0; c < kPanel; c += kLanes) store(sums + r * kPanel + c, Floats{});
    // Another core may hold the output's lines; taking them back overlaps with the product.
    UNROLLED for (int c = 0; c < kPanel; c += 16) __builtin_prefetch(out.data + r * out.stride + c, 1);
  }
  // Tiles of equal height, give or take a row: a last tile of one or two rows would wait on its own sums.
  with_format(matrix.format, [&](auto t) {
    const int tiles = (rows + t.tile_rows - 1) / t.tile_rows;
    with_rows<t.tile_rows>(rows / tiles, [&](auto height) {
      multiply_panel<decltype(t), height>(matrix.data + panel * matrix.panel_bytes,
                                          round_up(matrix.depth, kPad), operand, first_row, rows, tiles,
                                          sums);
    });
  });

  Floats bias[kTileVectors];
  UNROLLED for (int v = 0; v < kTileVectors; ++v) bias[v] = load(dense.bias + panel * kPanel + v * kLanes);
  const float* levels = operand.levels + first_row;
  auto write = [&](auto function) {
    for (int r = 0; r < rows; ++r) {
      UNROLLED for (int c = 0; c < kPanel; c += kLanes) {
        float* y = out.data + r * out.stride + c;
        store(y, function(load(sums + r * kPanel + c) + bias[c / kLanes] + levels[r], y));
      }
    }
  };
  switch (finish) {
    case Finish::store:
      return write([](Floats v, float*) { return v; });
    case Finish::add:
      return write([](Floats v, float* y) { return load(y) + v; });
    case Finish::gelu_tanh:
      return write([](Floats v, float*) { return gelu_tanh(v); });
    case Finish::gelu_erf:
      return write([](Floats v, float*) { return gelu_erf(v); });
    case Finish::relu:
      return write([](Floats v, float*) { return max(Floats{}, v); });
  }
}

}  // namespace
}  // namespace gpt2
