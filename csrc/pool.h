#pragma once

#include <sys/types.h>

#include <memory>

namespace gpt2 {

// Runs numbered tasks on the calling thread and `threads - 1` workers.
//
// Each thread starts on its own run of consecutive tasks, which keeps its reads sequential, and then takes
// from the end of the others'. A round ends when its tasks are done, not when every thread has turned up,
// so a worker that has lost its core holds nothing up unless it is in mid-task.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }

  // Starts the workers if this process has none: at first use, and again in a forked child.
  void ensure_workers();

  // Calls body(task, thread) for each task below `tasks`, and returns when all have finished.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks == 1 || threads_ == 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
    } else if (tasks > 0) {
      share(tasks, &body, [](const void* f, int task, int thread) { (*(const Body*)f)(task, thread); });
    }
  }

 private:
  struct Crew;
  using Call = void (*)(const void* body, int task, int thread);
  void share(int tasks, const void* body, Call call);

  const int threads_;
  pid_t owner_ = 0;
  std::unique_ptr<Crew> crew_;
};

}  // namespace gpt2
