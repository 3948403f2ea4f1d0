// A row of activations on its way into a product: LayerNorm, rotation and quantisation in one pass.
#pragma once

#include "format.h"

namespace gpt2 {
namespace {

// Reads a row as (x - mean) / deviation, with zeros past its width. A negative epsilon reads it as it is.
class Standardised {
 public:
  Standardised(const float* x, int width, float epsilon) : x_(x), width_(width) {
    if (epsilon < 0) return;
    mean_ = sum_of([](Floats v) { return v; }) / width;
    factor_ = 1 / __builtin_sqrtf(sum_of([](Floats v) { return v * v; }) / width + epsilon);
  }
  Floats operator[](int k) const {
    Floats v = (load(x_ + k) - mean_) * factor_;
    return __builtin_expect(k + kLanes <= width_, 1) ? v : lane_numbers() + k < width_ ? v : Floats{};
  }

 private:
  template <class Term>
  float sum_of(Term term) const {
    Floats sums[4] = {};  // one would wait on itself
    for (int k = 0; k < width_; k += 4 * kLanes) {
      UNROLLED for (int i = 0; i < 4; ++i) sums[i] += term((*this)[k + i * kLanes]);
    }
    return total((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  const float* x_;
  int width_;
  float mean_ = 0, factor_ = 1;
};

void standardise(const float* x, int width, float epsilon, float* out) {
  Standardised row(x, width, epsilon);
  for (int k = 0; k < width; k += kLanes) store(out + k, row[k]);
}

// The unnormalised Hadamard transform of the lanes of one vector.
template <int Distance = 1>
inline Floats rotate_lanes(Floats v) {
  if constexpr (Distance == kLanes) {
    return v;
  } else {
    Floats sign = (lane_numbers() & Distance) != 0 ? splat(-1.f) : splat(1.f);
    return rotate_lanes<Distance * 2>(fma(v, sign, exchange<Distance>(v, Lanes{})));
  }
}

// The sum of x0 x1 over the paired steps of a block.
template <class T, int Steps>
inline typename T::Word pair_products(const void* block) {
  using Sum = typename T::Sum;
  const typename T::Word* words = (const typename T::Word*)block;
  Sum pairs{};
  UNROLLED for (int first = 0; first < Steps; first += kLanes) {
    const int at = least(first, Steps - kLanes - 1);  // the last load stays inside the block
    const Ints step = lane_numbers() + at;
    const Ints leads = (step >= first) & (step % 3 == 0) & (step + 3 <= Steps);
    pairs = T::dot(pairs, (Sum)(load_as<Ints>(words + at) & leads), load_as<Sum>(words + at + 1));
  }
  return total(pairs);
}

// One depth block of `Count` vectors, into entry `at` of the operand.
template <class T, int Count>
inline void prepare_block(const Dense& dense, const Standardised row, int first, const Operand& operand,
                          size_t at) {
  using Input = typename T::Input;
  Input* out = (Input*)operand.values + at * kDepthBlock;
  Floats v[Count];
  UNROLLED for (int i = 0; i < Count; ++i) {
    int k = first + i * kLanes;
    v[i] = fma(row[k], load(dense.gain + k), load(dense.shift + k));
    if constexpr (T::rotated) v[i] = rotate_lanes(v[i]);
    if constexpr (!T::scaled) store(out + i * kLanes, v[i]);
  }
  if constexpr (T::scaled) {
    Floats peak{}, squares{};
    UNROLLED for (int i = 0; i < Count; ++i) {
      if (T::rotated && i % (kRotation / kLanes) == 0) butterflies<kRotation / kLanes>(v + i);
      peak = max(peak, abs(v[i])), squares = fma(v[i], v[i], squares);
    }
    using InputTraits = Traits<T::rotated ? Format::i8 : T::format>;
    float energy = total(squares);
    Floats scale = InputTraits::unit(splat(largest(peak)), splat(energy)), inverse = 1.f / scale;
    Words sum{};
    UNROLLED for (int i = 0; i < Count; ++i) {
      if constexpr (T::integer) {
        Ints level = nearest(v[i] * inverse);
        store(out + i * kLanes, level);
        sum += (Words)level;
      } else {
        store(out + i * kLanes, v[i] * inverse);
      }
    }
    operand.scales[at] = energy == energy ? scale[0] : energy;  // a NaN must reach the output
    if constexpr (T::offset != 0) operand.starts[at] = -T::offset * total(sum);
    if constexpr (T::paired)
      store_as(operand.starts + at, -pair_products<T, Count * kLanes / T::per_word>(out));
  }
}

void prepare(const Dense& dense, const float* x, const Operand& operand, int row_number) {
  const int depth = round_up(dense.matrix.depth, kPad);
  const Standardised row(x, dense.matrix.depth, dense.epsilon);
  with_format(dense.matrix.format, [&](auto t) {
    size_t at = row_number;
    int first = 0;
    for (; first + kDepthBlock <= depth; first += kDepthBlock, at += operand.rows)
      prepare_block<decltype(t), kDepthBlock / kLanes>(dense, row, first, operand, at);
    if (first < depth) prepare_block<decltype(t), kPad / kLanes>(dense, row, first, operand, at);
  });

  Floats level{};
  if (dense.level)
    for (int k = 0; k < depth; k += kLanes) level = fma(row[k], load(dense.level + k), level);
  operand.levels[row_number] = total(level);

  if (dense.moments)
    for (int k = 0; k < depth; k += kLanes) {
      Floats v = row[k];
      for (int i = 0; i < kLanes; ++i)
        dense.moments[k + i] += v[i], dense.moments[depth + k + i] += v[i] * v[i];
    }
}

}  // namespace
}  // namespace gpt2
