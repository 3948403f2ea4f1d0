// A token's log-probability, rank and entropy, from summaries of its row of logits, kLogitPad at a time.
//
// Scoring summarises each part as the head produces it, and a choice summarises a finished row. Both get
// the same bits.
#pragma once

#include "../simd/vector.h"
#include "kernels.h"

namespace gpt2 {
namespace {

constexpr float kHuge = 3e38f;

// Of `count` logits. One that is not finite makes the moment NaN.
inline Summary summarise(const float* logits, int count, float own) {
  auto summary = [&](auto read) -> Summary {
    Floats peak = read(0), mass{}, moment{};
    UNROLLED for (int i = kLanes; i < kLogitPad; i += kLanes) peak = max(peak, read(i));
    const float top = largest(peak);
    Ints above{};
    for (int i = 0; i < kLogitPad; i += kLanes) {
      const Floats below = read(i) - top, weight = exp(below);
      mass += weight, moment = fma(weight, below, moment), above -= read(i) > own;
    }
    return {top, total(mass), total(moment), total(above)};
  };
  if (count >= kLogitPad) return summary([&](int i) { return load(logits + i); });
  return summary([&](int i) { return lane_numbers() + i < count ? load(logits + i) : splat(-kHuge); });
}

struct Statistics {
  float top = -kInfinity, log_mass, entropy;
  int rank = 1;

  Statistics(const Summary* parts, size_t stride, int count) {
    for (int i = 0; i < count; ++i) {
      top = parts[i * stride].top > top ? parts[i * stride].top : top;
      rank += parts[i * stride].above;
    }
    Floats mass{}, moment{};
    for (int first = 0; first < count; first += kLanes) {
      Floats below{}, masses{}, moments{};
      for (int i = 0; i < least(kLanes, count - first); ++i) {
        const Summary& part = parts[(first + i) * stride];
        below[i] = part.top - top, masses[i] = part.mass, moments[i] = part.moment;
      }
      const Floats weight = exp(below);
      mass = fma(weight, masses, mass), moment += weight * moments + weight * below * masses;
    }
    log_mass = __builtin_logf(total(mass));
    entropy = log_mass - total(moment) / total(mass);
  }

  float logprob(float logit) const { return logit - top - log_mass; }
  Answer about(int token, float logit) const {
    return {entropy == entropy ? token : -1, rank, logprob(logit), entropy, kInfinity};
  }
};

Answer conclude(const Summary* parts, size_t stride, int count, int token, float own) {
  return Statistics(parts, stride, count).about(token, own);
}

}  // namespace
}  // namespace gpt2
