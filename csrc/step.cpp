#include "step.h"

#include <algorithm>
#include <atomic>

namespace gpt2 {
namespace {

constexpr int kTilesPerTask = 4;  // query tiles in an attention task: fewer balance better, more reuse keys
constexpr int kRowsPerTask = 4;
// Up to this many rows, each thread prepares them all for itself: cheaper than a barrier and shared lines.
constexpr int kPrivateRows = 12;

int deepest(Shape shape) { return padded(std::max(shape.width, shape.inner), kDepthBlock); }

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
  in_bands(rows, pieces(dense.matrix.columns, kernels.panel),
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

uint32_t Runner::read(const char* data, size_t bytes) {
  constexpr size_t kPiece = 1 << 20;
  std::atomic<uint32_t> sum{0};
  pool.run((bytes + kPiece - 1) / kPiece, [&](size_t piece, int) {
    sum += kernels.read(data + piece * kPiece, std::min(kPiece, bytes - piece * kPiece));
  });
  return sum;
}

}  // namespace gpt2
