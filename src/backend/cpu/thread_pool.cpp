#include "backend/cpu/thread_pool.h"

#include <hwy/cache_control.h>
#include <hwy/contrib/thread_pool/futex.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <set>
#include <string>
#include <system_error>

#include "base/error.h"
#include "base/sizes.h"

namespace isobit::cpu {
namespace {

using namespace std::chrono_literals;

constexpr auto kSpinBeforeYield = 20us;   // covers the gap between two ops
constexpr auto kSpinBeforeSleep = 300us;  // covers the gap between two steps

}  // namespace

int usable_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0)
    return static_cast<int>(std::thread::hardware_concurrency());
  std::set<int> first_siblings;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::ifstream siblings(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
    int first = 0;
    first_siblings.insert(siblings >> first ? first : cpu);
  }
  int64_t cores = std::ssize(first_siblings);
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) cores = std::min(cores, ceil_div(quota, period));
  return static_cast<int>(cores);
}

void ThreadPool::Signal::raise() {
  ++count_;
  if (sleepers_ > 0) hwy::WakeAll(count_);
}

void ThreadPool::Signal::await_change(uint32_t from, bool yield) {
  const auto start = std::chrono::steady_clock::now();
  while (count_ == from) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > kSpinBeforeSleep) {
      ++sleepers_;
      std::atomic_thread_fence(std::memory_order_seq_cst);
      hwy::BlockUntilDifferent(from, count_);
      --sleepers_;
    } else if (yield && waited > kSpinBeforeYield) {
      std::this_thread::yield();
    } else {
      hwy::Pause();
    }
  }
}

ThreadPool::ThreadPool(int threads) : runs_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&ThreadPool::serve, this, thread);
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads ({}); ask for fewer", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  started_.raise();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run_job(int tasks, Job job) {
  if (tasks <= 1 || workers_.empty()) {
    for (int index = 0; index < tasks; ++index) job.call(job.task, index, 0);
    return;
  }
  job_ = job;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const uint32_t finished = finished_.count();
  const auto first_task = [&](int thread) { return static_cast<int32_t>(int64_t{tasks} * thread / threads()); };
  for (int thread = 0; thread < threads(); ++thread) {
    runs_[thread].bounds.store({first_task(thread), first_task(thread + 1)}, std::memory_order_release);
  }
  started_.raise();
  // The caller never yields: every op needs it, and a busy process would keep its core for a whole time slice.
  if (!work(0)) finished_.await_change(finished, /*yield=*/false);
}

// Returns whether this thread ended the job. A job cannot end while one of its tasks is claimed, so job_ is read only
// after a claim.
bool ThreadPool::work(int thread) {
  int done = 0;
  for (int i = 0; i < threads(); ++i) {
    std::atomic<Run::Bounds>& bounds = runs_[(thread + i) % threads()].bounds;
    for (Run::Bounds seen = bounds.load(); seen.next < seen.end;) {
      if (!bounds.compare_exchange_weak(seen, {seen.next + 1, seen.end})) continue;
      job_.call(job_.task, seen.next, thread);
      ++done;
      seen = bounds.load();
    }
  }
  return done > 0 && unfinished_.fetch_sub(done) == done;
}

void ThreadPool::serve(int thread) {
  for (uint32_t started = started_.count(); !stopping_; started = started_.count()) {
    if (work(thread)) finished_.raise();
    // Holding no task, this is the best moment to give the core to anyone who wants it.
    started_.await_change(started, /*yield=*/true);
  }
}

}  // namespace isobit::cpu
