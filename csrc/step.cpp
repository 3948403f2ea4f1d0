#include "step.h"

#include <algorithm>
#include <atomic>

namespace gpt2 {
namespace {

constexpr int kHeadRows = 96;     // more rows read the head less often; their logits should stay in cache
constexpr int kTilesPerTask = 4;  // query tiles in an attention task: fewer balance better, more reuse keys
constexpr int kRowsPerTask = 4;
constexpr int kBandRows = 256;  // in a product task: more read the weights less often, fewer stay in cache
// Up to this many rows, each thread prepares them all for itself: cheaper than a barrier and shared lines.
constexpr int kPrivateRows = 12;

int deepest(Shape shape) { return padded(std::max(shape.width, shape.inner), kDepthBlock); }

int pieces(int whole, int piece) { return (whole + piece - 1) / piece; }

Rows offset(Rows rows, size_t row, int column = 0) {
  return {rows.data + row * rows.stride + column, rows.stride};
}

// Runs body(first row, rows, part, thread) for each band of the rows and each part of the columns.
template <class Body>
void in_bands(Pool& pool, int rows, int parts, const Body& body) {
  const int bands = pieces(rows, kBandRows);
  pool.run(bands * parts, [&](int task, int thread) {
    const int band = task / parts, first = band * rows / bands;
    body(first, (band + 1) * rows / bands - first, task % parts, thread);
  });
}

}  // namespace

Runner::Buffer::Buffer(int rows, int columns)
    : Rows{nullptr, size_t(padded(columns, kLogitPad)) + 16}, memory(rows * stride * sizeof(float)) {
  data = memory.as<float>();
}

Runner::OperandBuffer::OperandBuffer(size_t most_rows, int depth)
    : Operand{}, memory(most_rows * (depth + 2 * depth / kDepthBlock + 1) * sizeof(float)) {
  const size_t blocks = most_rows * depth / kDepthBlock;
  values = memory.as<char>();
  scales = memory.as<float>() + most_rows * depth;
  levels = scales + blocks;
  starts = reinterpret_cast<int32_t*>(levels + most_rows);
}

Runner::Runner(const Kernels& kernels, Shape shape, int threads)
    : kernels(kernels),
      shape(shape),
      pool(threads),
      residual(kMaxRows, shape.width),
      qkv(kMaxRows, 3 * shape.width),
      attended(kMaxRows, shape.width),
      expanded(kMaxRows, shape.inner),
      logits_(kHeadRows, shape.vocab),
      choice_scratch_(threads, kChoiceScratch * padded(shape.vocab, kLogitPad)),
      bands_(threads * kBandRows, kLogitPad),
      summaries_(sizeof(Summary) * kMaxRows * pieces(shape.vocab, kLogitPad)),
      shared_(kMaxRows, deepest(shape)) {
  for (int thread = 0; thread < threads; ++thread) private_.emplace_back(kPrivateRows, deepest(shape));
}

void Runner::step(const Model& model, const Cache& cache, const Batch& batch, const Outputs& outputs) {
  int rows = embed(model, batch);
  for (size_t number = 0; number < model.layers.size(); ++number) {
    const Layer& layer = model.layers[number];
    // Once the last layer has its keys and values, only the wanted rows have a reader.
    const bool last = number + 1 == model.layers.size();
    dense(layer.qkv, residual, rows, Finish::store, qkv);
    attention(cache, number, layer.attention_scale, batch, last);
    if (last) rows = keep_wanted(batch);
    dense(layer.attention_out, attended, rows, Finish::add, residual);
    dense(layer.expand, residual, rows, model.activation, expanded);
    dense(layer.contract, expanded, rows, Finish::add, residual);
  }
  auto is_score = [](const Query& query) {
    return query.want == kWantToken && query.token >= 0 && query.logprobs == 0;
  };
  if (rows && std::all_of(batch.queries, batch.queries + rows, is_score))
    return score(model.head, batch.queries, rows, outputs.answers);
  answer(model, batch, rows, outputs);
}

int Runner::embed(const Model& model, const Batch& batch) {
  int rows = 0;
  for (int s = 0; s < batch.span_count; ++s) rows += batch.spans[s].count;
  for (size_t row = 0, given = 0; row < size_t(rows); ++row)
    if (batch.tokens[row] < 0)
      std::copy_n(batch.embeddings + given++ * shape.width, shape.width, residual[row]);
  pool.run(rows, [&](int row, int) {
    float* x = residual[row];
    if (batch.tokens[row] >= 0) kernels.column(model.embeddings, batch.tokens[row], x);
    const float* position = model.positions + size_t(batch.positions[row]) * shape.width;
    for (int i = 0; i < shape.width; ++i) x[i] += position[i];
  });
  return rows;
}

void Runner::dense(const Dense& dense, Rows in, int rows, Finish finish, Rows out) {
  if (rows == 0) return;
  begin_product(dense, in, rows);
  in_bands(pool, rows, pieces(dense.matrix.columns, kernels.panel),
           [&](int first, int count, int panel, int thread) {
             kernels.product(dense, operand(dense, in, rows, thread), first, count, panel, finish,
                             offset(out, first, panel * kernels.panel));
           });
}

void Runner::begin_product(const Dense& dense, Rows in, int rows) {
  ++product_number_;
  if (rows <= kPrivateRows && !dense.moments) return;
  shared_.start(rows, product_number_);
  const int per_task = dense.moments ? rows : kRowsPerTask;  // moments are summed by one thread, in order
  pool.run(pieces(rows, per_task), [&](int task, int) {
    for (int row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row)
      kernels.prepare(dense, offset(in, row).data, shared_, row);
  });
}

const Operand& Runner::operand(const Dense& dense, Rows in, int rows, int thread) {
  if (shared_.product_number == product_number_) return shared_;
  OperandBuffer& own = private_[thread];
  if (own.product_number != product_number_) {
    own.start(rows, product_number_);
    for (int row = 0; row < rows; ++row) kernels.prepare(dense, offset(in, row).data, own, row);
  }
  return own;
}

void Runner::attention(const Cache& cache, int layer, float scale, const Batch& batch, bool wanted_only) {
  const int size = shape.head_size(), heads = shape.heads, longest = kTilesPerTask * kernels.tile_rows;
  const size_t head_bytes = kernels.head_cache_bytes(size, cache.half);
  auto pages = [&](const Span& span, int head) {
    return HeadCache{cache.data + (size_t(layer) * heads + head) * head_bytes, cache.block_bytes,
                     batch.blocks + span.first_block, size, cache.half};
  };

  int first_rows[kMaxRows], run_count = 0;
  QueryRun runs[kMaxRows];
  bool one_run_each = true;  // then no task reads what another writes, and a barrier can go
  for (int s = 0, row = 0, out_row = 0; s < batch.span_count; row += batch.spans[s++].count) {
    const Span& span = batch.spans[s];
    first_rows[s] = row;
    for (int t = wanted_only ? span.count - span.wanted : 0; t < span.count; t += longest) {
      const int count = std::min(longest, span.count - t);
      runs[run_count++] = {&span, span.first_slot + t, count, row + t, out_row};
      out_row += count;
    }
    one_run_each &= run_count == s + 1;
  }

  auto remember = [&](const Span& span, int head) {
    const int row = first_rows[&span - batch.spans];
    kernels.remember(pages(span, head), span.first_slot, span.count,
                     offset(qkv, row, shape.width + head * size),
                     offset(qkv, row, 2 * shape.width + head * size));
  };
  if (!one_run_each)
    pool.run(heads * batch.span_count,
             [&](int task, int) { remember(batch.spans[task % batch.span_count], task / batch.span_count); });
  pool.run(heads * run_count, [&](int task, int) {
    // A sequence's heads lie side by side in memory, but the runs of a long one share a head's keys.
    const int head = one_run_each ? task % heads : task / run_count;
    const QueryRun& run = runs[one_run_each ? task / heads : task % run_count];
    if (one_run_each) remember(*run.span, head);
    kernels.attend(pages(*run.span, head), run.slot, run.count, offset(qkv, run.in_row, head * size), scale,
                   offset(attended, run.out_row, head * size));
  });
}

int Runner::keep_wanted(const Batch& batch) {
  int kept = 0;
  for (int s = 0, end = 0; s < batch.span_count; ++s) {
    end += batch.spans[s].count;
    for (int row = end - batch.spans[s].wanted; row < end; ++row, ++kept)
      if (row != kept) std::copy_n(residual[row], shape.width, residual[kept]);
  }
  return kept;
}

void Runner::answer(const Model& model, const Batch& batch, int rows, const Outputs& outputs) {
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
  in_bands(pool, rows, parts, [&](int first, int count, int part, int thread) {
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

uint32_t Runner::read(const char* data, size_t bytes) {
  constexpr size_t kPiece = 1 << 20;
  std::atomic<uint32_t> sum{0};
  pool.run((bytes + kPiece - 1) / kPiece, [&](size_t piece, int) {
    sum += kernels.read(data + piece * kPiece, std::min(kPiece, bytes - piece * kPiece));
  });
  return sum;
}

}  // namespace gpt2
