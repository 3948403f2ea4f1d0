// Causal attention over the paged cache, for one head of one sequence.
//
// The softmax is online, over stretches of keys that start at fixed slots, and a masked key adds an exact
// zero. So a query gets the same bits whichever other queries share its tile.
#pragma once

#include "../simd/vector.h"
#include "kernels.h"

namespace gpt2 {
namespace {

constexpr int kStretch = 8 * kCacheBlock;  // longer rescales less often; a tile's scores must stay in L1
constexpr int kScratchStride = kMaxHeadSize + 16;

template <class Element>
struct Pages {
  const HeadCache& cache;
  int value_stride = round_up(cache.head_size, kPanel);

  Element* block(int slot) const {
    return (Element*)(cache.data + cache.blocks[slot / kCacheBlock] * cache.block_bytes);
  }
  Element* keys(int slot) const { return block(slot) + slot % kCacheBlock; }
  Element* values(int slot) const {
    return block(slot) + cache.head_size * kCacheBlock + slot % kCacheBlock * value_stride;
  }
};

template <class Element>
void remember_as(const HeadCache& cache, int first_slot, int count, Rows keys, Rows values) {
  const Pages<Element> pages{cache};
  auto convert = [](Element* out, const float* in) {
    Floats v = load(in);
    if constexpr (sizeof(Element) == 2) v = min(splat(65504.f), max(splat(-65504.f), v));
    store(out, v);
  };
  for (int t = 0; t < count; ++t) {
    Element *key = pages.keys(first_slot + t), *value = pages.values(first_slot + t);
    for (int d = 0; d < cache.head_size; d += kLanes) {
      Element narrow[kLanes];
      convert(narrow, keys.data + t * keys.stride + d);
      for (int i = 0; i < least(kLanes, cache.head_size - d); ++i) key[(d + i) * kCacheBlock] = narrow[i];
      convert(value + d, values.data + t * values.stride + d);
    }
  }
}

// out[Queries, kPanel] (+)= left[Queries, steps] @ right[steps, kPanel], prefetching the same shape at
// `ahead`.
template <int Queries, bool Add, class Element>
inline void mix(const float* left, const Element* right, int stride, int steps, const Element* ahead,
                float* out) {
  Floats sum[Queries][kTileVectors];
  UNROLLED for (int q = 0; q < Queries; ++q) {
    UNROLLED for (int v = 0; v < kTileVectors; ++v) {
      sum[q][v] = Add ? load(out + q * kScratchStride + v * kLanes) : Floats{};
    }
  }
  do {
    UNROLLED for (int line = 0; line < kPanel; line += 64 / sizeof(Element)) __builtin_prefetch(ahead + line);
    Floats row[kTileVectors];
    UNROLLED for (int v = 0; v < kTileVectors; ++v) row[v] = load(right + v * kLanes);
    UNROLLED for (int q = 0; q < Queries; ++q) {
      Floats factor = splat(left[q * kScratchStride]);
      UNROLLED for (int v = 0; v < kTileVectors; ++v) sum[q][v] = fma(row[v], factor, sum[q][v]);
    }
    ++left, right += stride, ahead += stride;
  } while (--steps);
  UNROLLED for (int q = 0; q < Queries; ++q) {
    UNROLLED for (int v = 0; v < kTileVectors; ++v) store(out + q * kScratchStride + v * kLanes, sum[q][v]);
  }
}

// One query's softmax so far.
struct Softmax {
  float top = -kInfinity;
  Floats mass{};

  // Turns `length` scores, of which `visible` count, into weights. Returns the factor for what came before.
  Floats absorb(float* scores, int length, int visible) {
    for (int i = visible < 0 ? 0 : visible / kLanes * kLanes; i < length; i += kLanes)
      store(scores + i, lane_numbers() + i < visible ? load(scores + i) : splat(-kInfinity));
    Floats peak = splat(top);
    for (int i = 0; i < length; i += kLanes) peak = max(peak, load(scores + i));
    const float before = top, now = top = largest(peak);
    Floats factor = exp(splat(before - now)), sum = mass * factor;
    for (int i = 0; i < length; i += kLanes) {
      Floats weight = exp(load(scores + i) - now);
      store(scores + i, weight);
      sum += weight;
    }
    mass = sum;
    return factor;
  }
};

template <int Queries, class Element>
__attribute__((noinline)) void attend_tile(const HeadCache& cache, int first_slot, Rows queries, float scale,
                                           Rows out) {
  const Pages<Element> pages{cache};
  const int size = cache.head_size, end = first_slot + Queries;
  alignas(64) float scaled[Queries][kScratchStride], scores[Queries][kScratchStride];
  alignas(64) float mixed[Queries][kScratchStride];
  Softmax softmax[Queries];
  for (int q = 0; q < Queries; ++q) {
    for (int d = 0; d < size; d += kLanes)
      store(scaled[q] + d, load(queries.data + q * queries.stride + d) * scale);
    for (int d = 0; d < pages.value_stride; d += kLanes) store(mixed[q] + d, Floats{});
  }

  for (int start = 0; start < end; start += kStretch) {
    const int stop = least(start + kStretch, end);
    for (int slot = start; slot < stop; slot += kPanel) {
      const Element* ahead = slot + kCacheBlock < stop ? pages.keys(slot + kCacheBlock)
                                                       : pages.values(start) + slot % kCacheBlock;
      mix<Queries, false>(scaled[0], pages.keys(slot), kCacheBlock, size, ahead, scores[0] + slot - start);
    }
    for (int q = 0; q < Queries; ++q) {
      Floats factor = softmax[q].absorb(scores[q], stop - start, first_slot + q + 1 - start);
      for (int d = 0; d < size; d += kLanes) store(mixed[q] + d, load(mixed[q] + d) * factor);
    }
    for (int slot = start; slot < stop; slot += kCacheBlock) {
      const int next = slot + kCacheBlock;
      const Element* ahead = next < stop ? pages.values(next) : pages.keys(next < end ? next : slot);
      for (int d = 0; d < size; d += kPanel)
        mix<Queries, true>(scores[0] + slot - start, pages.values(slot) + d, pages.value_stride,
                           least(kCacheBlock, stop - slot), ahead + d, mixed[0] + d);
    }
  }

  for (int q = 0; q < Queries; ++q) {
    const float inverse = 1 / total(softmax[q].mass);
    for (int d = 0; d < size; d += kLanes) store(mixed[q] + d, load(mixed[q] + d) * inverse);
    __builtin_memcpy(out.data + q * out.stride, mixed[q], size * sizeof(float));
  }
}

void remember(const HeadCache& cache, int first_slot, int count, Rows keys, Rows values) {
  (cache.half ? remember_as<uint16_t> : remember_as<float>)(cache, first_slot, count, keys, values);
}

void attend(const HeadCache& cache, int first_slot, int count, Rows queries, float scale, Rows out) {
  for (int tiles = (count + kTileRows - 1) / kTileRows; tiles; --tiles) {
    const int height = count / tiles;
    with_rows(height, [&](auto fixed) {
      (cache.half ? attend_tile<fixed, uint16_t> : attend_tile<fixed, float>)(cache, first_slot, queries,
                                                                              scale, out);
    });
    first_slot += height, count -= height;
    queries.data += height * queries.stride, out.data += height * out.stride;
  }
}

}  // namespace
}  // namespace gpt2
