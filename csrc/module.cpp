// gpt2_kernels._cpu. Its interface is described in _cpu.pyi.
#include "bindings.h"
#include "dispatch.h"

PYBIND11_MODULE(_cpu, module) {
  module.attr("BLOCK_SIZE") = gpt2::kCacheBlock;
  module.attr("MAX_ROWS") = gpt2::kMaxRows;
  module.attr("MAX_HEAD_SIZE") = gpt2::kMaxHeadSize;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const gpt2::Kernels* set : gpt2::supported_kernels()) names.push_back(set->name);
    return names;
  });
  gpt2::bind_weights(module);
  gpt2::bind_runner(module);
}
