#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>

namespace gpt2 {

constexpr int pieces(int whole, int piece) { return (whole + piece - 1) / piece; }
constexpr int padded(int n, int multiple) { return pieces(n, multiple) * multiple; }

// Zeroed private memory, committed as it is touched. A large area asks for huge pages, which spare a
// decoding step some 100,000 page-table walks.
class Memory {
 public:
  explicit Memory(size_t bytes) : mapped_(bytes + kHugePage) {
    start_ =
        mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start_ == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    if (bytes >= kHugePage) madvise(start_, mapped_, MADV_HUGEPAGE);
#endif
  }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() { munmap(start_, mapped_); }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(start_) + kHugePage - 1) & ~(kHugePage - 1));
  }

 private:
  static constexpr size_t kHugePage = size_t{2} << 20;
  size_t mapped_;
  void* start_;
};

}  // namespace gpt2
