// One head's share of a cache block, in f32 or i16, laid out in 32-bit words as attention multiplies them:
//   keys    [head size, token]
//   values  [panel of the head, token, kPanel]
//   units   [key or value, token], in i16 only: what one count of each token's key and value is worth
// An i16 word holds two neighbours along the axis that is summed: the head for keys, tokens for values.
#pragma once

#include "prepare.h"

namespace gpt2 {
namespace {

// In i16. The bits that values leave of an int32 sum go to the weights of the softmax.
constexpr int kValuePeak = 8191;

template <class Body>
inline auto with_cache_format(bool half, Body body) {
  return half ? body(Traits<Format::i16, false>{}) : body(Traits<Format::f32, false>{});
}

template <class T>
struct Pages {
  using Word = typename T::Word;
  const HeadCache& cache;
  int key_words = (cache.head_size + T::per_word - 1) / T::per_word;
  int words = (key_words + round_up(cache.head_size, kPanel) / T::per_word) * kCacheBlock;

  Word* block(int slot) const {
    return (Word*)(cache.data + cache.blocks[slot / kCacheBlock] * cache.block_bytes);
  }
  Word* keys(int slot) const { return block(slot) + slot % kCacheBlock; }
  Word* values(int slot, int d) const {
    const int token = (d / kPanel * kCacheBlock + slot % kCacheBlock) / T::per_word;
    return block(slot) + key_words * kCacheBlock + token * kPanel + d % kPanel;
  }
  float* key_unit(int slot) const { return (float*)keys(slot) + words; }
  float* value_unit(int slot) const { return key_unit(slot) + kCacheBlock; }
};

size_t head_cache_bytes(int head_size, bool half) {
  const HeadCache cache{nullptr, 0, nullptr, head_size, half};
  return with_cache_format(half, [&](auto t) {
    return 4 * size_t(Pages<decltype(t)>{cache}.words + t.integer * 2 * kCacheBlock);
  });
}

// unit_of(largest magnitude, sum of squares) for one head of a row, or NaN if it holds one.
template <class UnitOf>
inline float head_unit(const Standardised& head, int size, UnitOf unit_of) {
  Floats peak{}, squares{};
  for (int d = 0; d < size; d += kLanes)
    peak = max(peak, abs(head[d])), squares = fma(head[d], head[d], squares);
  const float energy = total(squares);
  return energy == energy ? unit_of(splat(largest(peak)), splat(energy))[0] : energy;
}

// Writes a key or a query as T::Input, padded to whole vectors with zeros, and returns its unit.
template <class T>
inline float narrow_key(const float* x, int size, float* out) {
  const Standardised head(x, size, -1);
  if constexpr (T::integer) {
    const float unit = head_unit(head, size, T::unit), inverse = 1 / unit;
    for (int d = 0; d < size; d += kLanes) store((int16_t*)out + d, nearest(head[d] * inverse));
    return unit;
  } else {
    for (int d = 0; d < size; d += kLanes) store(out + d, head[d]);
    return 1;
  }
}

template <class T>
inline void remember_token(const Pages<T>& pages, int slot, const float* key, const float* value) {
  const int size = pages.cache.head_size;
  alignas(64) float narrow[kMaxHeadSize];
  const float key_unit = narrow_key<T>(key, size, narrow);
  typename T::Word* column = pages.keys(slot);
  for (int word = 0; word < pages.key_words; ++word)
    column[word * kCacheBlock] = load_as<typename T::Word>(narrow + word);

  const Standardised head(value, size, -1);
  if constexpr (T::integer) {
    const float unit = head_unit(
        head, size, [](Floats peak, Floats) { return max(splat(0x1p-100f), peak * (1.f / kValuePeak)); });
    *pages.key_unit(slot) = key_unit, *pages.value_unit(slot) = unit;
    for (int d = 0; d < size; d += kLanes) {
      int32_t* words = pages.values(slot, d);
      const Words level = (Words)nearest(head[d] * (1 / unit));
      store_as(words, slot % 2 ? (load_as<Words>(words) & 0xffffu) | level << 16 : level);
    }
  } else {
    for (int d = 0; d < size; d += kLanes) store(pages.values(slot, d), head[d]);
  }
}

void remember(const HeadCache& cache, int first_slot, int count, Rows keys, Rows values) {
  with_cache_format(cache.half, [&](auto t) {
    for (int i = 0; i < count; ++i)
      remember_token(Pages<decltype(t)>{cache}, first_slot + i, keys.data + i * keys.stride,
                     values.data + i * values.stride);
  });
}

}  // namespace
}  // namespace gpt2
