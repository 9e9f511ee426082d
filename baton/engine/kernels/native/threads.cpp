#include "threads.h"

#include <sched.h>

#include <algorithm>
#include <chrono>

namespace {

constexpr uint64_t WHILE_WORKING_US = 100'000;  // longer than any tile
constexpr uint64_t BETWEEN_STEPS_US = 2'000;    // longer than the scheduler's turn
constexpr auto RETRY_INTERVAL = std::chrono::milliseconds(1);

uint64_t now_us() {
  auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::microseconds>(now).count() & 0xffff'ffff'ffff;
}

void pin([[maybe_unused]] int cpu) {
#ifdef __linux__
  if (cpu < 0 || cpu >= CPU_SETSIZE) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);
#endif
}

// Yields now and then, in case the thread being waited for needs this very core.
void relax(unsigned& spins) {
  if (++spins % 1024 == 0) sched_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Threads::Threads(const Core* cores, int count, void* table, uint16_t worker_id)
    : cores_(cores, cores + count), table_(static_cast<char*>(table)), worker_id_(worker_id), ranges_(count) {
  for (int i = 1; i < count; i++) helpers_.emplace_back([this, i] { help(i); });
}

Threads::~Threads() {
  {
    std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wake_.notify_all();
  for (auto& helper : helpers_) helper.join();
}

Threads::Awake::Awake(Threads& owner) : threads(owner) {
  if (threads.pinned_ != std::this_thread::get_id()) {
    threads.pinned_ = std::this_thread::get_id();
    pin(threads.cores_[0].cpu);
  }
  {
    std::lock_guard lock(threads.mutex_);
    threads.awake_ = true;
  }
  threads.wake_.notify_all();
}

Threads::Awake::~Awake() {
  threads.awake_ = false;
  threads.hold(threads.cores_[0], BETWEEN_STEPS_US);
}

bool Threads::hold(const Core& core, uint64_t microseconds) {
  auto& word = *reinterpret_cast<std::atomic<uint64_t>*>(table_ + 64 * core.index);
  uint64_t now = now_us(), mine = (now + microseconds) << 16 | worker_id_;
  if (core.owned) {
    word.store(mine, std::memory_order_relaxed);
    return true;
  }
  uint64_t seen = word.load(std::memory_order_relaxed), until = seen >> 16;
  // A hold too far ahead was written before the machine last started.
  bool taken = uint16_t(seen) != worker_id_ && until > now && until <= now + 2 * WHILE_WORKING_US;
  return !taken && word.compare_exchange_strong(seen, mine, std::memory_order_relaxed);
}

// Runs tasks until none is left or the core's owner takes it back. The job cannot change while a task is unfinished.
void Threads::work(int thread) {
  const Core& core = cores_[thread];
  int done = 0;
  for (size_t offset = 0; offset < ranges_.size(); offset++) {
    auto& tasks = ranges_[(thread + offset) % ranges_.size()].tasks;
    uint64_t left = tasks.load(std::memory_order_relaxed);
    while (uint32_t(left) < left >> 32 && hold(core, WHILE_WORKING_US))
      if (tasks.compare_exchange_weak(left, left + 1, std::memory_order_acquire)) {
        call_(task_, uint32_t(left++));
        done++;
      }
  }
  if (done && !core.owned) borrowed_.fetch_add(done, std::memory_order_relaxed);
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Threads::share(int count, const void* task, void (*call)(const void*, int)) {
  task_ = task;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  takers_.assign(1, 0);
  for (size_t i = 1; i < ranges_.size(); i++)
    if (ranges_[i].has_thread.load(std::memory_order_relaxed)) takers_.push_back(i);
  for (uint64_t i = 0, parts = takers_.size(); i < parts; i++)
    ranges_[takers_[i]].tasks.store(count * i / parts | count * (i + 1) / parts << 32, std::memory_order_release);
  jobs_.fetch_add(1, std::memory_order_release);
  work(0);
  for (unsigned spins = 0; unfinished_.load(std::memory_order_acquire);) relax(spins);
}

void Threads::help(int thread) {
  const Core& core = cores_[thread];
  pin(core.cpu);
  for (;;) {
    {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [this] { return awake_ || closing_; });
      if (closing_) return;
    }
    ranges_[thread].has_thread.store(hold(core, WHILE_WORKING_US), std::memory_order_relaxed);
    while (awake_ && hold(core, WHILE_WORKING_US)) {
      const unsigned job = jobs_.load(std::memory_order_acquire);
      work(thread);
      if (!hold(core, WHILE_WORKING_US)) break;
      for (unsigned spins = 0; awake_ && jobs_.load(std::memory_order_relaxed) == job;) relax(spins);
    }
    ranges_[thread].has_thread.store(false, std::memory_order_relaxed);
    if (!hold(core, BETWEEN_STEPS_US)) std::this_thread::sleep_for(RETRY_INTERVAL);
  }
}
