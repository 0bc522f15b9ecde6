// What planning a step costs the host, with thousands of requests waiting and a cache of a million tokens that is full.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <random>

#include "scheduler/scheduler.h"

namespace isobit {
namespace {

constexpr int kPage = 64;
constexpr int kCachePages = (1 << 20) / kPage;
constexpr int kSeats = 256;
constexpr int kWaiting = 5000;
constexpr int kSteps = 20000;

struct Live {
  std::vector<int32_t> prompt;
  int tokens_left;
};

// Prompts are one of 16 system prompts of 2,000 tokens and up to 2,000 of their own.
void measure(const char* name, const SchedulerLimits& limits) {
  std::mt19937 random(0);
  Scheduler scheduler(limits);
  std::map<SequenceId, Live> live;
  std::vector<double> micros;
  SequenceId next_id = 0;
  for (int step = 0; step < 2 * kSteps; ++step) {
    const SequenceId first_new = next_id;
    while (live.size() < kSeats + kWaiting) {
      Live& added =
          live[next_id++] = {std::vector<int32_t>(2000, random() % 16), 100 + static_cast<int>(random() % 400)};
      added.prompt.resize(2001 + random() % 2000, static_cast<int32_t>(next_id));
    }

    const auto start = std::chrono::steady_clock::now();
    for (SequenceId id = first_new; id < next_id; ++id) scheduler.add({id, live[id].prompt, live[id].tokens_left});
    for (const Work& work : scheduler.plan().work) {
      if (!work.reaches_end) continue;
      if (--live[work.id].tokens_left > 0) {
        scheduler.append(work.id, step);
      } else {
        scheduler.remove(work.id);
        live.erase(work.id);
      }
    }
    const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
    if (step >= kSteps) micros.push_back(took.count());
  }
  std::ranges::sort(micros);
  fmt::print("{:10} median {:.0f} us, 99th percentile {:.0f} us, with {} running and {} waiting\n", name,
             micros[kSteps / 2], micros[kSteps * 99 / 100], scheduler.running(), scheduler.waiting());
}

}  // namespace
}  // namespace isobit

int main() {
  using namespace isobit;
  SchedulerLimits limits{.step_tokens = 2048,
                         .seats = kSeats,
                         .pools = {{{kCachePages}, {0}, {2 * kSeats}}},
                         .page_tokens = kPage,
                         .two_forms = true};
  measure("dense", limits);
  limits.recurrent = true;
  measure("hybrid", limits);
  limits.recurrent = false;
  limits.window = 1024;
  limits.pools[kWindowPages] = {kCachePages / 2};
  measure("windowed", limits);
}
