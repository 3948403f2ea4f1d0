// From a row of logits to a token and its statistics. gpt2_engine/backends/choice.py states the rules.
#pragma once

#include "select.h"
#include "statistics.h"

namespace gpt2 {
namespace {

// Standard Gumbel noise as a function of (key, token), as gpt2_engine/backends/choice.py defines it.
inline Floats gumbel(uint64_t key, Ints tokens) {
  key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9u;
  key = (key ^ key >> 27) * 0x94d049bb133111ebu;
  key ^= key >> 31;
  auto scramble = [](Words x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
  };
  Words bits = scramble(scramble((Words)tokens + uint32_t(key)) ^ uint32_t(key >> 32));
  Floats u = min((to_floats((Ints)(bits >> 1)) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
  // -log(1 - u), by its series where 1 - u would round: that end lets rare tokens win as often as they
  // should.
  Floats series = u * fma(fma(fma(u, splat(0.25f), splat(1.f / 3)), u, splat(0.5f)), u, splat(1.f));
  return -log(u < 0x1p-5f ? series : -log(1.f - u));
}

class Chooser {
 public:
  explicit Chooser(const Choice& choice)
      : choice_(choice),
        query_(*choice.query),
        stride_(round_up(choice.vocab, kLogitPad)),
        row_{choice.logits, nullptr, choice.vocab},
        room_{choice.scratch, (int32_t*)(choice.scratch + stride_), 0},
        spare_(choice.scratch + 2 * stride_),
        unedited_(choice.scratch + 3 * stride_) {
    for (int i = choice.vocab; i < stride_; ++i) choice.logits[i] = -kInfinity;
  }

  Answer answer(Alternative* alternatives) {
    if (!finite()) return {-1, 0, 0, 0, 0};
    Winner winner{query_.token, kInfinity};
    if (winner.token < 0) with_edits([&] { winner = pick(); });
    Answer answer =
        query_.logprobs < 0 ? Answer{winner.token, 0, 0, 0, 0} : describe(winner.token, alternatives);
    answer.lead = winner.lead;
    return answer;
  }

  // A small top-k needs the edge of its set right; otherwise only the best noisy scores matter.
  Candidates shortlist() {
    constexpr int kMargin = 16, kSmallTopK = 128;
    Candidates list;
    with_edits([&] {
      if (query_.temperature == 0 || (query_.top_k && query_.top_k <= kSmallTopK)) {
        list = row_.best(query_.temperature == 0 ? kMargin : query_.top_k * 3 / 2 + kMargin, room_, spare_);
      } else {
        const float top = row_.top();
        for (int i = 0; i < stride_; i += kLanes) store(spare_ + i, tempered(row_, i, top) + noise(row_, i));
        list = Candidates{spare_, nullptr, row_.count}.best(kMargin, room_, room_.values);
      }
    });
    return list;
  }

 private:
  bool finite() const {
    Ints count{};
    for (int i = 0; i < stride_; i += kLanes) count -= abs(load(row_.values + i)) < kInfinity;
    return total(count) == row_.count;
  }

  template <class Body>
  void with_edits(Body body) {
    for (int i = 0; i < query_.edits; ++i) {
      const Edit& edit = choice_.edits[i];
      float x = (unedited_[i] = row_.values[edit.token]) + edit.bias;
      x = (x < 0 ? x * edit.penalty : x / edit.penalty) - edit.cost;
      row_.values[edit.token] = x > kHuge ? kHuge : x == x ? x : -kInfinity;
    }
    body();
    for (int i = query_.edits; i--;) row_.values[choice_.edits[i].token] = unedited_[i];
  }

  Floats tempered(const Candidates& list, int i, float top) const {
    return (load(list.values + i) - top) / query_.temperature;
  }

  Floats noise(const Candidates& list, int i) const {
    const Ints tokens = list.tokens_at(i);
    if (!choice_.noise) return gumbel(query_.key, tokens);
    Floats given;
    for (int lane = 0; lane < kLanes; ++lane)
      given[lane] = choice_.noise[least(tokens[lane], row_.count - 1)];
    return given;
  }

  Winner pick() {
    if (query_.temperature == 0) return row_.argmax([&](int i) { return load(row_.values + i); });
    Candidates list = query_.top_k ? row_.best(query_.top_k, room_, spare_) : row_;
    const float top = list.top();
    if (top == -kInfinity) return {0, 0};  // every token is banned: as argmax would have it
    auto weigh = [&] {
      for (int i = 0; i < list.count; i += kLanes) store(spare_ + i, exp(tempered(list, i, top)));
      return list.weight_from(-kInfinity, spare_);
    };
    auto floor_at = [&](float weight) { return top + query_.temperature * __builtin_logf(weight); };
    if (query_.top_p < 1) {
      // Tokens under this floor weigh less than 1 - top_p together, so the search can do without them.
      const float mass = weigh();
      list = list.from(floor_at((1 - query_.top_p) * mass / list.count / 2), room_);
      const float left = weigh(), need = query_.top_p * mass;
      list = list.from(list.floor_for(need < left ? need : left, spare_), room_);
    }
    if (query_.min_p > 0) list = list.from(floor_at(query_.min_p), room_);
    const Winner winner = list.argmax([&](int i) { return tempered(list, i, top) + noise(list, i); });
    return {winner.token, winner.lead * query_.temperature};
  }

  Answer describe(int token, Alternative* alternatives) {
    const float own = row_.values[token];
    Summary* parts = (Summary*)spare_;
    for (int first = 0; first < stride_; first += kLogitPad)
      parts[first / kLogitPad] = summarise(row_.values + first, row_.count - first, own);
    const Statistics statistics(parts, 1, stride_ / kLogitPad);
    if (query_.logprobs) list_best(statistics, alternatives);
    return statistics.about(token, own);
  }

  void list_best(const Statistics& statistics, Alternative* alternatives) {
    const Candidates list = row_.best(query_.logprobs, room_, spare_);
    const float floor = list.floor_for(query_.logprobs);
    int written = 0;
    for (int ties = 0; ties < 2; ++ties)
      for (int i = 0; i < list.count && written < query_.logprobs; ++i)
        if ((list.values[i] == floor) == ties)
          alternatives[written++] = {list.tokens[i], statistics.logprob(list.values[i])};
  }

  const Choice& choice_;
  const Query& query_;
  const int stride_;
  const Candidates row_, room_;
  float *const spare_, *const unedited_;
};

int shortlist(const Choice& choice, const int32_t** tokens) {
  Candidates list = Chooser(choice).shortlist();
  *tokens = list.tokens;
  return list.count;
}

Answer choose(const Choice& choice, Alternative* alternatives) {
  return Chooser(choice).answer(alternatives);
}

}  // namespace
}  // namespace gpt2
