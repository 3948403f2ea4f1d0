#include "dispatch.h"

#include <stdexcept>

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#define GPT2_DECLARE(isa)       \
  namespace isa {               \
  extern const Kernels kernels; \
  }

namespace gpt2 {

GPT2_DECLARE(avx512_amd)
GPT2_DECLARE(avx512_vnni)
GPT2_DECLARE(avx512)
GPT2_DECLARE(avx2)
GPT2_DECLARE(neon)
GPT2_DECLARE(generic)

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> sets;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  // On Intel's cores, 512-bit additions and multiplications compete for the same two ports.
  if (has_vnni && __builtin_cpu_is("amd")) sets.push_back(&avx512_amd::kernels);
  if (has_vnni) sets.push_back(&avx512_vnni::kernels);
  if (has_avx512) sets.push_back(&avx512::kernels);
  if (has_avx2) sets.push_back(&avx2::kernels);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&neon::kernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  sets.push_back(&neon::kernels);
#endif
  sets.push_back(&generic::kernels);
  return sets;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* set : supported_kernels())
    if (name == set->name) return *set;
  throw std::invalid_argument("this CPU has no instruction set named " + name);
}

}  // namespace gpt2
