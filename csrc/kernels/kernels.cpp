// Compiled once per instruction set, with GPT2_ISA as its name and GPT2_SIMD_HEADER as its primitives.
#include "attention.h"
#include "choice.h"
#include "pack.h"
#include "prepare.h"
#include "product.h"

#define GPT2_TEXT(name) #name
#define GPT2_NAME(name) GPT2_TEXT(name)

namespace gpt2 {
namespace {

uint32_t read_memory(const char* data, size_t bytes) {
  Words sum{};
  for (size_t line = 0; line + 64 <= bytes; line += 64) {
    __builtin_prefetch(data + line + kPrefetchBytes);
    sum += load_as<Words>(data + line);
  }
  return total(sum);
}

}  // namespace

namespace GPT2_ISA {
extern const Kernels kernels{GPT2_NAME(GPT2_ISA),
                             kPanel,
                             kTileRows,
                             panel_bytes,
                             pack,
                             unpack,
                             column,
                             standardise,
                             prepare,
                             product,
                             head_cache_bytes,
                             remember,
                             attend,
                             shortlist,
                             choose,
                             summarise,
                             conclude,
                             read_memory};
}
}  // namespace gpt2
