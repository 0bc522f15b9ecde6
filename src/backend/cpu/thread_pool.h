// Threads that share the tasks of one op. Each starts on a run of its own, so that it streams through memory, and then
// helps with the others' runs.
//
// An op ends when its tasks are done, not when every thread has shown up. OpenMP's and Highway's pools end with a
// barrier, at which one descheduled thread costs each op a time slice.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace isobit::cpu {

// Physical cores within this process's affinity mask and its container's quota.
int usable_cores();

class ThreadPool {
 public:
  // The thread that calls `run` is one of `threads`.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(runs_.size()); }

  // Calls task(index, thread) for each index below `tasks`. One caller at a time; a task does not throw.
  template <typename Task>
  void run(int tasks, const Task& task) {
    run_job(tasks, {.task = &task, .call = [](const void* erased, int index, int thread) {
                      (*static_cast<const Task*>(erased))(index, thread);
                    }});
  }

 private:
  static constexpr size_t kCacheLine = 128;  // CPUs fetch lines in pairs

  struct Job {
    const void* task;
    void (*call)(const void* task, int index, int thread);
  };

  // Unclaimed tasks. Both bounds are in one word, so that a claim is valid however late its thread is.
  struct alignas(kCacheLine) Run {
    struct alignas(uint64_t) Bounds {
      int32_t next;
      int32_t end;
    };
    std::atomic<Bounds> bounds;
  };

  // A counter whose waiters spin for a while, and then sleep.
  class alignas(kCacheLine) Signal {
   public:
    uint32_t count() const { return count_.load(); }
    void raise();
    void await_change(uint32_t from, bool yield);

   private:
    std::atomic<uint32_t> count_ = 0;
    std::atomic<int> sleepers_ = 0;
  };

  void run_job(int tasks, Job job);
  bool work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Run> runs_;
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_ = false;
  alignas(kCacheLine) Job job_{};
  std::atomic<int> unfinished_ = 0;
  Signal started_;
  Signal finished_;
};

}  // namespace isobit::cpu
