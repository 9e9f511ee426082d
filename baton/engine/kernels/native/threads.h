// The threads of one worker, and the lending of cores between the workers of one host.
//
// A worker has a thread for every core. Each core has a word in memory that the workers share: who
// holds it, and until when. Its owner takes it at will. Anyone else takes it only once the hold has
// run out, and looks again before every tile. A dead or frozen worker's holds simply expire.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

struct Core {
  int32_t index;  // in the shared table
  int32_t cpu;    // to pin the thread to, or -1
  int32_t owned;
};

class Threads {
 public:
  // The caller of `each` runs on cores[0]. `table` has 64 bytes for each core.
  Threads(const Core* cores, int count, void* table, uint16_t worker_id);
  ~Threads();

  // The helper threads spin while an object of this type exists, and sleep otherwise.
  struct Awake {
    explicit Awake(Threads& threads);
    ~Awake();
    Threads& threads;
  };

  // Runs task(0) ... task(count - 1). Each thread starts with its own range of consecutive tasks, so that what one task
  // prefetches for the next stays on the same core. Then it steals work from the other threads' ranges.
  template <class Task> void each(int count, const Task& task) {
    if (count == 1) return task(0);
    share(count, &task, [](const void* t, int i) { (*static_cast<const Task*>(t))(i); });
  }

  // How many tasks have run on other workers' cores.
  uint64_t borrowed_tasks() const { return borrowed_; }

 private:
  struct alignas(64) TaskRange {
    std::atomic<uint64_t> tasks{0};  // the next task, and in the high half the end of the range
    std::atomic<bool> has_thread{false};
  };

  void share(int count, const void* task, void (*call)(const void*, int));
  void work(int thread);
  void help(int thread);
  bool hold(const Core& core, uint64_t microseconds);

  const std::vector<Core> cores_;
  char* const table_;
  const uint16_t worker_id_;
  std::vector<TaskRange> ranges_;
  std::vector<int> takers_;
  std::vector<std::thread> helpers_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<bool> awake_{false};
  bool closing_ = false;
  std::thread::id pinned_;

  const void* task_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  alignas(64) std::atomic<unsigned> jobs_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint64_t> borrowed_{0};
};
