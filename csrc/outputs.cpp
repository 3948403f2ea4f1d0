// The end of a step: the last layer's wanted rows become hidden states, logits, scores or tokens.
#include <algorithm>

#include "step.h"

namespace gpt2 {
namespace {

bool is_score(const Query& query) {
  return query.want == kWantToken && query.token >= 0 && query.logprobs == 0;
}

}  // namespace

void Runner::answer(const Model& model, const Batch& batch, int rows, const Outputs& outputs) {
  if (rows && std::all_of(batch.queries, batch.queries + rows, is_score))
    return score(model.head, batch.queries, rows, outputs.answers);

  // Hidden states leave here, and the rows that need the head close ranks.
  int query_of[kMaxRows], head_rows = 0;
  float *hidden = outputs.hidden, *logits = outputs.logits, *logits_of[kMaxRows];
  for (int row = 0; row < rows; ++row) {
    if (batch.queries[row].want == kWantHidden) {
      kernels.standardise(residual[row], shape.width, model.head.epsilon, attended[0]);
      hidden = std::copy_n(attended[0], shape.width, hidden);
      continue;
    }
    if (row != head_rows) std::copy_n(residual[row], shape.width, residual[head_rows]);
    logits_of[head_rows] = logits;
    if (batch.queries[row].want == kWantLogits) logits += shape.vocab;
    query_of[head_rows++] = row;
  }

  for (int first = 0, count; first < head_rows; first += count) {
    count = (head_rows - first) / pieces(head_rows - first, kHeadRows);
    const Rows in = offset(residual, first);
    dense(model.screen ? *model.screen : model.head, in, count, Finish::store, logits_);
    pool.run(count, [&](int row, int thread) {
      const size_t number = query_of[first + row];
      const Query& query = batch.queries[number];
      if (query.want == kWantLogits)
        return (void)std::copy_n(logits_[row], shape.vocab, logits_of[first + row]);
      const float* noise =
          query.noise_row < 0 ? nullptr : batch.noise + size_t(query.noise_row) * shape.vocab;
      const Choice choice{logits_[row],           shape.vocab, &query, batch.edits + query.first_edit, noise,
                          choice_scratch_[thread]};
      if (model.screen) {
        const Operand& input = operand(model.head, in, count, thread);
        const int32_t* tokens;
        for (int i = 0, listed = kernels.shortlist(choice, &tokens), done = -1; i < listed; ++i)
          if (const int panel = tokens[i] / kernels.panel; panel != done)
            kernels.product(model.head, input, row, 1, done = panel, Finish::store,
                            offset(logits_, row, panel * kernels.panel));
      }
      outputs.answers[number] =
          kernels.choose(choice, outputs.alternatives + number * outputs.most_alternatives);
    });
  }
}

// The head and its reductions in one pass: logits are summarised while they are in the core's own cache.
void Runner::score(const Dense& head, const Query* queries, int rows, Answer* answers) {
  const int parts = pieces(shape.vocab, kLogitPad), panel = kernels.panel;
  Summary* summaries = summaries_.as<Summary>();  // [part, row]
  float own[kMaxRows];
  auto multiply = [&](int first, int count, int column, int thread) {
    kernels.product(head, operand(head, residual, rows, thread), first, count, column / panel, Finish::store,
                    offset(bands_, size_t(thread) * kBandRows, column % kLogitPad));
  };

  begin_product(head, residual, rows);
  pool.run(rows, [&](int row, int thread) {
    const int token = queries[row].token;
    multiply(row, 1, token - token % panel, thread);
    own[row] = bands_[thread * kBandRows][token % kLogitPad];
  });
  in_bands(rows, parts, [&](int first, int count, int part, int thread) {
    const int start = part * kLogitPad, columns = std::min(kLogitPad, shape.vocab - start);
    for (int column = start; column < start + columns; column += panel)
      multiply(first, count, column, thread);
    for (int row = 0; row < count; ++row)
      summaries[part * rows + first + row] =
          kernels.summarise(bands_[thread * kBandRows + row], columns, own[first + row]);
  });
  pool.run(rows, [&](int row, int) {
    answers[row] = kernels.conclude(summaries + row, rows, parts, queries[row].token, own[row]);
  });
}

}  // namespace gpt2
