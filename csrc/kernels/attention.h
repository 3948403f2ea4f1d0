// Causal attention over the paged cache, for one head of one sequence.
//
// The softmax is online, over stretches of keys that start at fixed slots, and a masked key adds an exact
// zero. So a query gets the same bits whichever other queries share its tile.
#pragma once

#include "pages.h"

namespace gpt2 {
namespace {

constexpr int kStretch = 8 * kCacheBlock;  // longer rescales less often; a tile's scores must stay in L1
constexpr int kScratchStride = kMaxHeadSize + 16;

// [Queries, kPanel] sums, in registers.
template <class T, int Queries>
struct Tile {
  using Word = typename T::Word;
  typename T::Sum sum[Queries][kTileVectors] = {};

  // += left[Queries, steps] @ right[steps, kPanel], in words. Prefetches the same shape at `ahead`.
  INLINED void add(const float* left, const Word* right, int stride, int steps, const Word* ahead) {
    do {
      UNROLLED for (int line = 0; line < kPanel; line += 16) __builtin_prefetch(ahead + line);
      typename T::Sum row[kTileVectors];
      UNROLLED for (int v = 0; v < kTileVectors; ++v) row[v] = load_as<typename T::Sum>(right + v * kLanes);
      UNROLLED for (int q = 0; q < Queries; ++q) {
        const auto factor = splat(load_as<Word>(left + q * kScratchStride));
        UNROLLED for (int v = 0; v < kTileVectors; ++v) sum[q][v] = T::dot(sum[q][v], row[v], factor);
      }
      ++left, right += stride, ahead += stride;
    } while (--steps);
  }

  Floats at(int q, int v) const { return __builtin_convertvector(sum[q][v], Floats); }
};

// One query's softmax so far. A stretch of `length` scores passes through its three methods, in place.
template <class T>
struct Softmax {
  float top = -kInfinity;
  Floats mass{};
  float decay;     // the latest stretch's factor for what came before it
  float unit = 1;  // of its weights

  void find_top(float* scores, int length, int visible) {
    for (int i = visible < 0 ? 0 : visible / kLanes * kLanes; i < round_up(length, kPanel); i += kLanes)
      store(scores + i, lane_numbers() + i < visible ? load(scores + i) : splat(-kInfinity));
    Floats peak = splat(top);
    for (int i = 0; i < length; i += 2 * kLanes)
      peak = max(peak, max(load(scores + i), load(scores + i + kLanes)));
    const float before = top;
    top = largest(peak), decay = exp(splat(before - top))[0];
  }

  // In integers, a weight also carries the unit of its value.
  void weigh(float* scores, int length, const float* value_units) {
    const float now = top;
    Floats sum = mass * decay, heaviest{}, burden{};
    for (int i = 0; i < length; i += kLanes) {
      Floats weight = exp(load(scores + i) - now);
      sum += weight;
      if constexpr (T::integer)
        weight *= load(value_units + i), heaviest = max(heaviest, weight), burden += weight;
      store(scores + i, weight);
    }
    mass = sum;
    if constexpr (T::integer) {
      constexpr float kMostBurden = INT32_MAX / kValuePeak - kStretch;  // so that no sum overflows
      const Floats fits =
          max(splat(largest(heaviest) * (1.f / 32767)), splat(total(burden) * (1 / kMostBurden)));
      unit = max(splat(0x1p-100f), fits)[0];  // this operand order keeps a NaN
    }
  }

  void narrow(float* weights, int length) const {
    const float inverse = 1 / unit;
    for (int i = 0; i < length; i += kLanes)
      store((int16_t*)weights + i, nearest(load(weights + i) * inverse));
  }
};

template <class T, int Queries>
__attribute__((noinline)) void attend_tile(const HeadCache& cache, int first_slot, Rows queries, float scale,
                                           Rows out) {
  const Pages<T> pages{cache};
  const int size = cache.head_size, end = first_slot + Queries;
  alignas(64) float asking[Queries][kScratchStride], scores[Queries][kScratchStride];
  alignas(64) float mixed[Queries][kScratchStride], value_units[kStretch];
  float score_units[Queries];
  Softmax<T> softmax[Queries];
  for (int q = 0; q < Queries; ++q) {
    score_units[q] = scale * narrow_key<T>(queries.data + q * queries.stride, size, asking[q]);
    for (int d = 0; d < round_up(size, kPanel); d += kLanes) store(mixed[q] + d, Floats{});
  }

  for (int start = 0; start < end; start += kStretch) {
    const int stop = least(start + kStretch, end);
    for (int slot = start; slot < stop; slot += kPanel) {
      Tile<T, Queries> tile;
      tile.add(asking[0], pages.keys(slot), kCacheBlock, pages.key_words,
               slot + kCacheBlock < stop ? pages.keys(slot + kCacheBlock)
                                         : pages.values(start, 0) + slot % kCacheBlock);
      UNROLLED for (int v = 0; v < kTileVectors; ++v) {
        const int at = slot + v * kLanes;
        Floats key_units = splat(1.f);
        if constexpr (T::integer) {
          key_units = load(pages.key_unit(at));
          store(value_units + at - start, lane_numbers() + at < stop ? load(pages.value_unit(at)) : Floats{});
        }
        UNROLLED for (int q = 0; q < Queries; ++q)
            store(scores[q] + at - start, tile.at(q, v) * (key_units * score_units[q]));
      }
    }
    // Pass by pass, so that no query waits for its own reductions.
    const int length = stop - start;
    for (int q = 0; q < Queries; ++q) softmax[q].find_top(scores[q], length, first_slot + q + 1 - start);
    for (int q = 0; q < Queries; ++q) softmax[q].weigh(scores[q], length, value_units);
    for (int q = 0; q < Queries && T::integer; ++q) softmax[q].narrow(scores[q], length);
    for (int d = 0; d < size; d += kPanel) {
      Tile<T, Queries> tile;
      for (int slot = start; slot < stop; slot += kCacheBlock) {
        const int next = slot + kCacheBlock;
        tile.add(scores[0] + (slot - start) / T::per_word, pages.values(slot, d), kPanel,
                 (least(kCacheBlock, stop - slot) + T::per_word - 1) / T::per_word,
                 next < stop         ? pages.values(next, d)
                 : d + kPanel < size ? pages.values(start, d + kPanel)
                                     : pages.keys(next < end ? next : slot));
      }
      UNROLLED for (int q = 0; q < Queries; ++q) {
        UNROLLED for (int v = 0; v < kTileVectors; ++v) {
          float* y = mixed[q] + d + v * kLanes;
          store(y, fma(tile.at(q, v), splat(softmax[q].unit), load(y) * softmax[q].decay));
        }
      }
    }
  }

  for (int q = 0; q < Queries; ++q) {
    const float inverse = 1 / total(softmax[q].mass);
    for (int d = 0; d < size; d += kLanes) store(mixed[q] + d, load(mixed[q] + d) * inverse);
    __builtin_memcpy(out.data + q * out.stride, mixed[q], size * sizeof(float));
  }
}

void attend(const HeadCache& cache, int first_slot, int count, Rows queries, float scale, Rows out) {
  for (int tiles = (count + kTileRows - 1) / kTileRows; tiles; --tiles) {
    const int height = count / tiles;
    with_cache_format(cache.half, [&](auto t) {
      with_rows(height,
                [&](auto fixed) { attend_tile<decltype(t), fixed>(cache, first_slot, queries, scale, out); });
    });
    first_slot += height, count -= height;
    queries.data += height * queries.stride, out.data += height * out.stride;
  }
}

}  // namespace
}  // namespace gpt2
