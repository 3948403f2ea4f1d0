#include "pool.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace gpt2 {
namespace {

using Clock = std::chrono::steady_clock;

// Spinning covers the gap between two stages. Yielding covers Python's turn between two steps, and gives a
// crowded core to whoever has work. After that a thread sleeps, and waking it costs some 50 microseconds.
constexpr auto kSpin = std::chrono::microseconds(10), kYield = std::chrono::microseconds(500);

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Lets threads wait for a condition on atomics, at no cost to the signaller while nobody sleeps.
class Signal {
 public:
  template <class Ready>
  void wait(Ready ready) {
    if (ready()) return;
    const auto start = Clock::now();
    for (auto waited = Clock::duration::zero(); waited < kYield; waited = Clock::now() - start) {
      for (int i = 0; i < 16; ++i, relax())
        if (ready()) return;
      if (waited > kSpin) std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, ready);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// The tasks [first, end) that one thread has left, in one word so that both ends can be taken from.
struct alignas(128) Share {
  std::atomic<uint64_t> bounds{0};

  void assign(uint64_t first, uint64_t end) { bounds.store(end << 32 | first, std::memory_order_release); }

  // Half of what is left: the owner takes the front half, and any other thread the back.
  std::pair<int, int> take(bool own) {
    for (uint64_t seen = bounds.load(std::memory_order_relaxed);;) {
      const uint32_t first = seen, end = seen >> 32;
      if (first == end) return {0, 0};
      const uint64_t count = (end - first + 1) / 2;
      if (bounds.compare_exchange_weak(seen, own ? seen + count : seen - (count << 32)))
        return own ? std::pair(first, first + uint32_t(count)) : std::pair(end - uint32_t(count), end);
    }
  }
};

}  // namespace

struct Pool::Crew {
  std::vector<Share> shares;
  std::vector<std::thread> workers;
  // Read only by a thread that holds a task, so the round cannot end and change them meanwhile.
  const void* body = nullptr;
  Call call = nullptr;
  alignas(128) std::atomic<uint64_t> round{0};
  std::atomic<bool> closing{false};
  alignas(128) std::atomic<int> unfinished{0};
  alignas(128) Signal started, finished;

  explicit Crew(int threads) : shares(threads) {}

  ~Crew() {
    closing = true;
    ++round;
    started.notify();
    for (std::thread& worker : workers) worker.join();
  }

  void work(int thread) {
    int done = 0;
    for (size_t i = 0; i < shares.size(); ++i) {
      Share& share = shares[(thread + i) % shares.size()];
      for (;;) {
        const auto [first, end] = share.take(i == 0);
        if (first == end) break;
        for (int task = first; task < end; ++task, ++done) call(body, task, thread);
      }
    }
    if (done && (unfinished -= done) == 0) finished.notify();
  }

  void serve(int thread) {
    for (uint64_t seen = 0; !closing; work(thread)) {
      started.wait([&] { return round != seen; });
      seen = round;
    }
  }
};

Pool::Pool(int threads) : threads_(threads) {}

// A forked child has the parent's crew but not its threads, and perhaps a locked mutex: it is abandoned.
Pool::~Pool() {
  if (owner_ != getpid()) (void)crew_.release();
}

void Pool::ensure_workers() {
  if (owner_ == getpid()) return;
  (void)crew_.release();
  auto crew = std::make_unique<Crew>(threads_);
  for (int thread = 1; thread < threads_; ++thread)
    crew->workers.emplace_back(&Crew::serve, crew.get(), thread);
  crew_ = std::move(crew);
  owner_ = getpid();
}

void Pool::share(int tasks, const void* body, Call call) {
  Crew& crew = *crew_;
  crew.body = body, crew.call = call;
  crew.unfinished.store(tasks, std::memory_order_relaxed);
  for (int64_t thread = 0; thread < threads_; ++thread)
    crew.shares[thread].assign(thread * tasks / threads_, (thread + 1) * tasks / threads_);
  ++crew.round;
  crew.started.notify();
  crew.work(0);
  crew.finished.wait([&] { return crew.unfinished == 0; });
}

}  // namespace gpt2
