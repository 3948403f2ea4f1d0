// Python's way to run a model: the step, and its stages one by one.
#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "bindings.h"
#include "dispatch.h"

namespace gpt2 {
namespace {

using namespace py::literals;

class OwnedRunner : public Runner {
 public:
  using Runner::Runner;

  // Runs `work` without the GIL. The working memory serves one call at a time; a call that was under way
  // when the process forked has no thread in the child, and does not count there.
  template <class Work>
  void exclusively(Work work) {
    py::gil_scoped_release release;
    if (user_.exchange(getpid()) == getpid())
      throw std::runtime_error("the runner is in use by another thread");
    struct Leave {
      std::atomic<pid_t>& user;
      ~Leave() { user = 0; }
    } leave{user_};
    pool.ensure_workers();
    work();
  }

 private:
  std::atomic<pid_t> user_{0};
};

std::unique_ptr<OwnedRunner> make_runner(const std::string& isa, int width, int inner, int heads, int vocab,
                                         int threads) {
  require(std::min({width, inner, heads, vocab, threads}) > 0, "sizes must be positive");
  require(std::max({width, inner, vocab}) <= 1 << 24 && threads <= 1024, "a size is too large");
  require(width % heads == 0 && width / heads <= kMaxHeadSize,
          "heads must divide the width into at most 512");
  return std::make_unique<OwnedRunner>(kernels_named(isa), Shape{width, inner, heads, vocab}, threads);
}

size_t block_bytes(const OwnedRunner& runner, size_t layers, bool half) {
  return layers * runner.shape.heads * runner.kernels.head_cache_bytes(runner.shape.head_size(), half);
}

Cache checked_cache(const OwnedRunner& runner, Array<uint8_t>& cache, size_t layers, bool half) {
  const size_t bytes = block_bytes(runner, layers, half);
  require(cache.ndim() == 2 && size_t(cache.shape(1)) == bytes, "the cache must be [blocks, block bytes]");
  return {(char*)cache.mutable_data(), bytes, half};
}

struct Counts {
  int64_t tokens = 0, wanted = 0;
};

Counts check_spans(const Array<Span>& spans, const Array<int32_t>& blocks, int64_t cache_blocks) {
  Counts counts;
  for (const Span *span = spans.data(), *end = span + spans.size(); span != end; ++span) {
    require(span->count > 0 && span->wanted >= 0 && span->wanted <= span->count, "bad span");
    require(span->first_slot >= 0 && span->first_slot < 1 << 30 && span->first_block >= 0, "bad span");
    const int64_t needed = (int64_t(span->first_slot) + span->count + kCacheBlock - 1) / kCacheBlock;
    require(span->first_block + needed <= blocks.size(), "a span has too few blocks");
    counts.tokens += span->count, counts.wanted += span->wanted;
  }
  require(counts.tokens <= kMaxRows, "too many tokens for one step");
  for (py::ssize_t i = 0; i < blocks.size(); ++i)
    require(blocks.data()[i] >= 0 && blocks.data()[i] < cache_blocks, "a block is outside the cache");
  return counts;
}

int64_t rows_of(const std::optional<Array<float>>& array, int columns) {
  require(!array || (array->ndim() == 2 && array->shape(1) == columns), "an array has the wrong row length");
  return array ? array->shape(0) : 0;
}

void check_query(const Query& query, int vocab, int64_t edits, int64_t noise_rows) {
  require(query.want >= kWantHidden && query.want <= kWantToken, "unknown kind of output");
  require(query.token >= -1 && query.token < vocab, "a scored token is outside the vocabulary");
  require(query.temperature >= 0 && query.temperature <= 1e30f, "bad temperature");
  require(query.top_p > 0 && query.top_p <= 1 && query.min_p >= 0 && query.min_p <= 1, "bad top_p or min_p");
  require(query.top_k >= 0 && query.top_k <= vocab && query.logprobs <= vocab, "bad top_k or logprobs");
  require(query.first_edit >= 0 && query.edits >= 0 && query.edits <= vocab &&
              int64_t(query.first_edit) + query.edits <= edits,
          "bad range of edits");
  require(query.noise_row < noise_rows, "a row of noise is missing");
}

py::tuple step(OwnedRunner& runner, const OwnedModel& model, Array<uint8_t> cache, bool half,
               Array<Span> spans, Array<int32_t> blocks, Array<int32_t> tokens, Array<int32_t> positions,
               Array<Query> queries, Array<Edit> edits, std::optional<Array<float>> embeddings,
               std::optional<Array<float>> noise) {
  const Shape shape = runner.shape;
  require(model.kernels == &runner.kernels && model.embeddings.depth == shape.width &&
              model.embeddings.columns == shape.vocab && model.layers[0].expand.matrix.columns == shape.inner,
          "the model does not match the runner");
  const Cache pages = checked_cache(runner, cache, model.layers.size(), half);
  const Counts counts = check_spans(spans, blocks, cache.shape(0));
  require(tokens.size() == counts.tokens && positions.size() == counts.tokens,
          "one id and position per token");
  require(queries.size() == counts.wanted, "one query per wanted token");
  int64_t embedded = 0;
  for (int i = 0; i < counts.tokens; ++i) {
    require(tokens.data()[i] >= -1 && tokens.data()[i] < shape.vocab, "a token is outside the vocabulary");
    require(positions.data()[i] >= 0 && positions.data()[i] < model.window,
            "a position is outside the window");
    embedded += tokens.data()[i] < 0;
  }
  require(embedded == rows_of(embeddings, shape.width), "one embedding per token of -1");
  for (py::ssize_t i = 0; i < edits.size(); ++i)
    require(edits.data()[i].token >= 0 && edits.data()[i].token < shape.vocab,
            "an edit is outside the vocabulary");
  int wanting[3] = {}, most = 0;
  for (const Query *query = queries.data(), *end = query + queries.size(); query != end; ++query) {
    check_query(*query, shape.vocab, edits.size(), rows_of(noise, shape.vocab));
    ++wanting[query->want], most = std::max(most, query->logprobs);
  }

  Array<float> hidden({wanting[kWantHidden], shape.width}), logits({wanting[kWantLogits], shape.vocab});
  Array<Answer> answers(queries.size());
  Array<Alternative> alternatives({int(queries.size()), most});
  const Batch batch{spans.data(),   int(spans.size()), blocks.data(),
                    tokens.data(),  positions.data(),  embeddings ? embeddings->data() : nullptr,
                    queries.data(), edits.data(),      noise ? noise->data() : nullptr};
  const Outputs outputs{hidden.mutable_data(), logits.mutable_data(), answers.mutable_data(),
                        alternatives.mutable_data(), most};
  runner.exclusively([&] { runner.step(model, pages, batch, outputs); });
  return py::make_tuple(hidden, logits, answers, alternatives);
}

void copy_rows(Rows from, Rows to, int rows, int columns) {
  for (int row = 0; row < rows; ++row)
    std::copy_n(from.data + row * from.stride, columns, to.data + row * to.stride);
}

Array<float> mlp(OwnedRunner& runner, const OwnedDense& expand, Finish activation, const OwnedDense& contract,
                 Array<float> x) {
  const int width = runner.shape.width, inner = runner.shape.inner;
  require(expand.kernels == &runner.kernels && expand.matrix.depth == width &&
              expand.matrix.columns == inner && contract.kernels == &runner.kernels &&
              contract.matrix.depth == inner && contract.matrix.columns == width,
          "the matrices do not match the runner");
  const int64_t rows = rows_of(x, width);
  Array<float> y({rows, int64_t(width)});
  float *in = const_cast<float*>(x.data()), *out = y.mutable_data();
  runner.exclusively([&] {
    for (int64_t first = 0; first < rows; first += kMaxRows) {
      const int count = std::min<int64_t>(kMaxRows, rows - first);
      copy_rows({in + first * width, size_t(width)}, runner.residual, count, width);
      runner.dense(expand, runner.residual, count, activation, runner.expanded);
      runner.dense(contract, runner.expanded, count, Finish::store, runner.residual);
      copy_rows(runner.residual, {out + first * width, size_t(width)}, count, width);
    }
  });
  return y;
}

Array<float> attention(OwnedRunner& runner, Array<uint8_t> cache, bool half, Array<Span> spans,
                       Array<int32_t> blocks, Array<float> qkv, float scale) {
  const int width = runner.shape.width;
  const Cache pages = checked_cache(runner, cache, 1, half);
  const int rows = check_spans(spans, blocks, cache.shape(0)).tokens;
  require(rows == rows_of(qkv, 3 * width), "one row of queries, keys and values per token");
  Array<float> y({rows, width});
  const Rows in{const_cast<float*>(qkv.data()), size_t(3 * width)}, out{y.mutable_data(), size_t(width)};
  Batch batch{};
  batch.spans = spans.data(), batch.span_count = spans.size(), batch.blocks = blocks.data();
  runner.exclusively([&] {
    copy_rows(in, runner.qkv, rows, 3 * width);
    runner.attention(pages, 0, scale, batch, false);
    copy_rows(runner.attended, out, rows, width);
  });
  return y;
}

void read(OwnedRunner& runner, Array<uint8_t> memory) {
  runner.exclusively([&] { runner.read((const char*)memory.data(), memory.size()); });
}

}  // namespace

void bind_runner(py::module_& module) {
  PYBIND11_NUMPY_DTYPE(Span, count, first_slot, wanted, first_block);
  PYBIND11_NUMPY_DTYPE(Query, want, token, temperature, top_p, min_p, top_k, logprobs, first_edit, edits,
                       noise_row, key);
  PYBIND11_NUMPY_DTYPE(Edit, token, bias, penalty, cost);
  PYBIND11_NUMPY_DTYPE(Answer, token, rank, logprob, entropy, lead);
  PYBIND11_NUMPY_DTYPE(Alternative, token, logprob);
  module.attr("SPAN") = py::dtype::of<Span>();
  module.attr("QUERY") = py::dtype::of<Query>();

  py::class_<OwnedRunner>(module, "Runner")
      .def(py::init(&make_runner), "isa"_a, "width"_a, "inner"_a, "heads"_a, "vocab"_a, "threads"_a)
      .def("block_bytes", block_bytes, "layers"_a, "half"_a)
      .def("step", step, "model"_a, "cache"_a.noconvert(), "half"_a, "spans"_a, "blocks"_a, "tokens"_a,
           "positions"_a, "queries"_a, "edits"_a, "embeddings"_a = py::none(), "noise"_a = py::none())
      .def("mlp", mlp, "expand"_a, "activation"_a, "contract"_a, "x"_a)
      .def("attention", attention, "cache"_a.noconvert(), "half"_a, "spans"_a, "blocks"_a, "qkv"_a, "scale"_a)
      .def("read", read, "memory"_a.noconvert());
}

}  // namespace gpt2
