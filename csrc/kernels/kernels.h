// The boundary between portable code and the kernels, which are compiled once per instruction set.
// Only plain data crosses it: an inline function shared by both sides could be linked in its AVX-512 form.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gpt2 {

constexpr int kPad = 64;          // float rows and matrix sides are stored in multiples of this
constexpr int kDepthBlock = 128;  // inputs that share a scale; every sum is built block by block
constexpr int kMaxRows = 512;     // tokens in one step
constexpr int kCacheBlock = 32;   // tokens in one block of the KV cache
constexpr int kMaxHeadSize = 512;
constexpr int kLogitPad = 256;  // rows of logits are stored in multiples of this

// i8 and i4 are rotated: their weights and inputs both pass through 64-point Hadamard blocks.
enum class Format : int { f32, i16, i8, i4 };

// A [depth, columns] matrix in panels of Kernels::panel columns, each panel contiguous in reading order.
struct Matrix {
  Format format;
  int depth, columns;
  size_t panel_bytes;
  char* data;
};

// y = (x * gain + shift) @ matrix + bias + level(x), where x is first standardised if epsilon >= 0.
// Vectors are zero-padded to kPad.
struct Dense {
  Matrix matrix;
  const float *gain, *shift, *bias;
  const float* level;  // optional: level(x) = x . level, the share that a centred matrix leaves out
  float epsilon;
  double* moments;  // optional [2, padded depth]: running sums of x and x * x
};

// The left side of a product, in the matrix's number format.
struct Operand {
  int rows;
  char* values;     // [depth block, row, kDepthBlock]
  float* scales;    // [depth block, row]
  int32_t* starts;  // [depth block, row]: the bits of what a sum starts from, to cancel an offset or pairing
  float* levels;    // [row]
};

enum class Finish : int { store, add, gelu_tanh, gelu_erf, relu };

struct Rows {
  float* data;
  size_t stride;
};

// One attention head's view of the paged cache. pages.h has the layout.
struct HeadCache {
  char* data;
  size_t block_bytes;
  const int32_t* blocks;
  int head_size;
  bool half;  // i16 instead of f32
};

// Applied in this order: add `bias`, push towards -inf by the factor `penalty`, subtract `cost`.
struct Edit {
  int32_t token;
  float bias, penalty, cost;
};

enum Want : int32_t { kWantHidden, kWantLogits, kWantToken };

// What is asked of one output row.
struct Query {
  int32_t want;
  int32_t token;  // the token to report on, or -1 to choose one
  float temperature, top_p, min_p;
  int32_t top_k;     // 0 keeps all
  int32_t logprobs;  // alternatives to report, or -1 for no statistics at all
  int32_t first_edit, edits;
  int32_t noise_row;  // row of the caller's noise, or -1 to derive it from the key
  uint64_t key;
};

struct Answer {
  int32_t token;  // -1 if the logits are not finite
  int32_t rank;   // 1 for the likeliest token
  float logprob, entropy;
  float lead;  // of a chosen token over the runner-up, in logits
};

struct Alternative {
  int32_t token;
  float logprob;
};

// Of kLogitPad logits, with each taken as its distance d below the top one.
struct Summary {
  float top, mass, moment;  // the sums of exp(d) and of d exp(d)
  int32_t above;            // how many beat the scored token
};

// One row of logits on its way to an Answer.
struct Choice {
  float* logits;  // [vocab rounded up to kLogitPad]; left as found
  int vocab;
  const Query* query;
  const Edit* edits;
  const float* noise;  // optional [vocab]
  float* scratch;      // [kChoiceScratch, vocab rounded up to kLogitPad]
};
constexpr int kChoiceScratch = 4;

struct Kernels {
  const char* name;
  int panel;      // columns in a panel
  int tile_rows;  // rows that one pass over a panel serves
  size_t (*panel_bytes)(Format, int depth);
  // Fills a panel from `columns` columns at source[k * k_stride + column * column_stride] (byte strides).
  void (*pack)(const Matrix&, int panel, const char* source, ptrdiff_t k_stride, ptrdiff_t column_stride,
               int columns);
  // Reads back unrotated formats: a whole panel as [depth, panel], or one column as [depth].
  void (*unpack)(const Matrix&, int panel, Rows out);
  void (*column)(const Matrix&, int column, float* out);
  void (*standardise)(const float* x, int width, float epsilon, float* out);
  void (*prepare)(const Dense&, const float* x, const Operand&, int row);
  // `out` points at the row of `first_row`, and the panel's first column.
  void (*product)(const Dense&, const Operand&, int first_row, int rows, int panel, Finish, Rows out);
  size_t (*head_cache_bytes)(int head_size, bool half);  // in one block
  // Tokens first_slot .. first_slot + count of one sequence.
  void (*remember)(const HeadCache&, int first_slot, int count, Rows keys, Rows values);
  void (*attend)(const HeadCache&, int first_slot, int count, Rows queries, float scale, Rows out);
  // Lists, in rising order, tokens among which the choice will fall even if the logits are rough.
  int (*shortlist)(const Choice&, const int32_t** tokens);
  Answer (*choose)(const Choice&, Alternative* alternatives);
  // `own` is the logit of the scored token.
  Summary (*summarise)(const float* logits, int count, float own);
  Answer (*conclude)(const Summary* parts, size_t stride, int count, int token, float own);
  uint32_t (*read)(const char* data, size_t bytes);  // streams memory, to measure bandwidth
};

}  // namespace gpt2
