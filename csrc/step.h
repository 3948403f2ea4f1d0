// One step of GPT-2: a ragged batch of new tokens in, the wanted outputs out.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "kernels/kernels.h"
#include "memory.h"
#include "pool.h"

namespace gpt2 {

struct Shape {
  int width, inner, heads, vocab;
  int head_size() const { return width / heads; }
};

struct Layer {
  Dense qkv, attention_out, expand, contract;
  float attention_scale;
};

struct Model {
  Finish activation;
  Matrix embeddings;       // [width, vocab]
  const float* positions;  // [window, width]
  std::vector<Layer> layers;
  Dense head;
  std::optional<Dense> screen;  // a rough head: with it, only a shortlist goes through the real one
};

// [block, layer, head, keys and values]
struct Cache {
  char* data;
  size_t block_bytes;
  bool half;
};

// Consecutive new tokens of one sequence. Outputs are wanted for the last `wanted` of them.
struct Span {
  int32_t count, first_slot, wanted;
  int32_t first_block;  // where its block table starts in Batch::blocks
};

struct Batch {
  const Span* spans;
  int span_count;
  const int32_t* blocks;
  const int32_t* tokens;     // per token; -1 takes the next row of `embeddings`
  const int32_t* positions;  // per token
  const float* embeddings;   // [any, width]
  const Query* queries;      // per wanted token
  const Edit* edits;
  const float* noise;  // [any, vocab]
};

// Hidden states and logits are filled in the order of the queries that want them.
struct Outputs {
  float* hidden;              // [any, width], standardised but without the last LayerNorm's gain and bias
  float* logits;              // [any, vocab]
  Answer* answers;            // per query
  Alternative* alternatives;  // [query, most_alternatives]
  int most_alternatives;
};

// The threads and working memory for models of one shape. It trusts its arguments: the bindings check them.
class Runner {
 public:
  Runner(const Kernels& kernels, Shape shape, int threads);

  void step(const Model&, const Cache&, const Batch&, const Outputs&);

  // The two stages that a step is made of.
  void dense(const Dense&, Rows in, int rows, Finish, Rows out);
  void attention(const Cache&, int layer, float scale, const Batch&, bool wanted_only);

  uint32_t read(const char* data, size_t bytes);

  const Kernels& kernels;
  const Shape shape;
  Pool pool;

  // [kMaxRows, columns], padded so that kernels may read whole vectors and rows fall in different cache sets.
  struct Buffer : Rows {
    Buffer(int rows, int columns);
    Memory memory;
    float* operator[](size_t row) const { return data + row * stride; }
  };
  const Buffer residual, qkv, attended, expanded;

 private:
  static constexpr int kHeadRows = 96;   // more read the head less often; their logits should stay in cache
  static constexpr int kBandRows = 256;  // in a task: more read the weights less often, fewer stay in cache

  // Queries of one span that one task serves.
  struct QueryRun {
    const Span* span;
    int slot, count, in_row, out_row;
  };

  struct alignas(128) OperandBuffer : Operand {
    OperandBuffer(size_t most_rows, int depth);
    void start(int row_count, uint64_t number) { rows = row_count, product_number = number; }
    Memory memory;
    uint64_t product_number = 0;  // of the product whose input it holds
  };

  static Rows offset(Rows rows, size_t row, int column = 0) {
    return {rows.data + row * rows.stride + column, rows.stride};
  }

  // Runs body(first row, rows, part, thread) for each band of the rows and each part of the columns.
  template <class Body>
  void in_bands(int rows, int parts, const Body& body) {
    const int bands = pieces(rows, kBandRows);
    pool.run(bands * parts, [&](int task, int thread) {
      const int band = task / parts, first = band * rows / bands;
      body(first, (band + 1) * rows / bands - first, task % parts, thread);
    });
  }

  void begin_product(const Dense&, Rows in, int rows);
  // The prepared input of the latest product.
  const Operand& operand(const Dense&, Rows in, int rows, int thread);
  int embed(const Model&, const Batch&);
  int keep_wanted(const Batch&);
  void answer(const Model&, const Batch&, int rows, const Outputs&);
  void score(const Dense& head, const Query*, int rows, Answer*);

  const Buffer logits_, choice_scratch_, bands_;
  const Memory summaries_;
  OperandBuffer shared_;
  std::deque<OperandBuffer> private_;  // per thread
  uint64_t product_number_ = 0;
};

}  // namespace gpt2
