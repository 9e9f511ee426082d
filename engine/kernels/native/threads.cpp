#include "threads.h"

#include <sched.h>

#include <algorithm>
#include <chrono>

namespace {

constexpr uint64_t WHILE_WORKING_US = 100'000;  // longer than any tile
constexpr uint64_t BETWEEN_STEPS_US = 2'000;    // longer than the scheduler's turn
constexpr auto LOOK_AGAIN = std::chrono::milliseconds(5);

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

Threads::Threads(const Core* cores, int count, void* table, uint16_t holder)
    : cores_(cores, cores + count), table_(static_cast<char*>(table)), holder_(holder) {
  for (int i = 1; i < count; i++) helpers_.emplace_back([this, i] { help(cores_[i]); });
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
  uint64_t now = now_us(), mine = (now + microseconds) << 16 | holder_;
  if (core.owned) {
    word.store(mine, std::memory_order_relaxed);
    return true;
  }
  uint64_t seen = word.load(std::memory_order_relaxed), until = seen >> 16;
  // A hold too far ahead was written before the machine last started.
  bool taken = uint16_t(seen) != holder_ && until > now && until <= now + 2 * WHILE_WORKING_US;
  return !taken && word.compare_exchange_strong(seen, mine, std::memory_order_relaxed);
}

// Claims and runs some tasks, and returns how many. The job cannot change while any is unfinished.
int Threads::work() {
  int left = unclaimed_.load(std::memory_order_relaxed), take;
  do {
    if (left == 0) return 0;
    take = std::clamp(left / (2 * int(cores_.size())), 1, run_.load(std::memory_order_relaxed));
  } while (!unclaimed_.compare_exchange_weak(left, left - take, std::memory_order_acquire));
  for (int i = 0, first = count_ - left; i < take; i++) call_(task_, first + i);
  unfinished_.fetch_sub(take, std::memory_order_release);
  return take;
}

void Threads::share(int count, int run, const void* task, void (*call)(const void*, int)) {
  task_ = task;
  call_ = call;
  count_ = count;
  run_.store(run, std::memory_order_relaxed);
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_.store(count, std::memory_order_release);
  while (hold(cores_[0], WHILE_WORKING_US) && work()) {}
  for (unsigned spins = 0; unfinished_.load(std::memory_order_acquire);) relax(spins);
}

void Threads::help(const Core& core) {
  pin(core.cpu);
  for (;;) {
    {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [this] { return awake_ || closing_; });
      if (closing_) return;
    }
    while (awake_ && hold(core, WHILE_WORKING_US)) {
      int done = work();
      if (done && !core.owned) borrowed_.fetch_add(done, std::memory_order_relaxed);
      for (unsigned spins = 0; awake_ && !unclaimed_.load(std::memory_order_relaxed);) relax(spins);
    }
    if (!hold(core, BETWEEN_STEPS_US)) std::this_thread::sleep_for(LOOK_AGAIN);
  }
}
