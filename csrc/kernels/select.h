// The best few of a row of logits, found by thresholds rather than by sorting.
#pragma once

#include "../simd/vector.h"
#include "kernels.h"

namespace gpt2 {
namespace {

struct Winner {
  int token;
  float lead;  // over the second-best score
};

// Values, padded to whole vectors with -inf, and the tokens they belong to, in rising order.
struct Candidates {
  float* values;
  int32_t* tokens;  // null for the whole vocabulary
  int count;

  Ints tokens_at(int i) const { return tokens ? load_as<Ints>(tokens + i) : lane_numbers() + i; }

  float top() const {
    Floats peak = splat(-kInfinity);
    for (int i = 0; i < count; i += kLanes) peak = max(peak, load(values + i));
    return largest(peak);
  }

  // The weight of the values that reach `floor`; without weights, their number.
  float weight_from(float floor, const float* weights) const {
    Floats sum{};
    for (int i = 0; i < count; i += kLanes)
      sum += load(values + i) >= floor ? (weights ? load(weights + i) : splat(1.f)) : Floats{};
    return total(sum);
  }

  // The highest floor that keeps a weight of `need`, by bisection over the bit patterns of floats.
  float floor_for(float need, const float* weights = nullptr) const {
    auto in_order = [](uint32_t rank) {
      uint32_t bits = rank >> 31 ? rank ^ 0x80000000u : ~rank;
      return load_as<float>(&bits);
    };
    uint32_t rank = 0;
    for (uint32_t bit = 0x80000000u; bit; bit >>= 1)
      if (weight_from(in_order(rank | bit), weights) >= need) rank |= bit;
    return rank ? in_order(rank) : -kInfinity;
  }

  // Those that reach `floor`, written to `room`, which may be this list's own.
  Candidates from(float floor, Candidates room) const {
    int kept = 0;
    for (int i = 0; i < count; i += kLanes) {
      if (!any(load(values + i) >= floor)) continue;
      for (int j = i; j < least(i + kLanes, count); ++j) {
        const float value = values[j];
        room.tokens[kept] = tokens ? tokens[j] : j, room.values[kept] = value;
        kept += value >= floor;
      }
    }
    for (int i = kept; i % kLanes; ++i) room.values[i] = -kInfinity, room.tokens[i] = 0;
    return {room.values, room.tokens, kept};
  }

  // The k best of a whole row, with all that tie with the k-th. `spare` has the row's size.
  Candidates best(int k, Candidates room, float* spare) const {
    // The k-th best among the maxima of groups is a floor that leaves little more than k.
    Candidates maxima{spare, nullptr, 0};
    for (int first = 0; first < count; first += kLogitPad, maxima.count += kLanes) {
      Floats peak = load(values + first);
      UNROLLED for (int i = kLanes; i < kLogitPad; i += kLanes) peak = max(peak, load(values + first + i));
      store(spare + maxima.count, peak);
    }
    Candidates few = from(maxima.floor_for(k), room);
    return few.from(few.floor_for(k), room);
  }

  // The token with the highest score(i), the lowest on a tie.
  template <class Score>
  Winner argmax(Score score) const {
    Floats best = splat(-kInfinity), second = best;
    Ints where{};
    for (int i = 0; i < count; i += kLanes) {
      Floats scores = score(i);
      where = scores > best ? splat(i) : where;
      second = max(min(scores, best), second), best = max(scores, best);
    }
    const float top = largest(best);
    Ints index = best == top ? where + lane_numbers() : splat(INT32_MAX);
    int first = reduce(index, [](Ints a, Ints b) { return a < b ? a : b; });
    const float runner_up = largest(index == first ? second : best);
    return {tokens ? tokens[first] : first, top > runner_up ? top - runner_up : 0};
  }
};

}  // namespace
}  // namespace gpt2
