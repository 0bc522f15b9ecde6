#include "backend/cpu/thread_pool.h"

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "base/random.h"

namespace isobit::cpu {
namespace {

// With more threads than cores, workers turn up late for jobs that are over.
TEST(ThreadPool, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    std::vector<std::atomic<bool>> busy(threads);
    for (int job = 0; job < 20'000; ++job) {
      const auto tasks = static_cast<int>(random_bits(threads, job) % 40);
      std::vector<int> calls(tasks);
      pool.run(tasks, [&](int index, int thread) {
        EXPECT_FALSE(busy.at(thread).exchange(true));
        ++calls.at(index);
        busy[thread] = false;
      });
      ASSERT_EQ(calls, std::vector(tasks, 1));
    }
  }
}

// Returns only if both sleeping workers wake, and the others take over the run of the one that is held up.
TEST(ThreadPool, WakesSleepersAndSharesWork) {
  constexpr int kTasks = 30;
  ThreadPool pool(3);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  std::atomic<int> done = 0;
  pool.run(kTasks, [&](int index, int /*thread*/) {
    const bool held_up = index == 0 || index == 10;
    while (held_up && done < kTasks - 2) std::this_thread::yield();
    ++done;
  });
  EXPECT_EQ(done, kTasks);
}

TEST(ThreadPool, WaitsForASlowWorker) {
  ThreadPool pool(2);
  std::atomic<bool> worker_started = false;
  int worker_tasks = 0;
  pool.run(2, [&](int /*index*/, int thread) {
    if (thread == 0) {
      while (!worker_started) std::this_thread::yield();
      return;
    }
    worker_started = true;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    ++worker_tasks;
  });
  EXPECT_GE(worker_tasks, 1);
}

}  // namespace
}  // namespace isobit::cpu
