// The scheduler's policy: who goes first, and how much is computed. simulation_test.cpp checks the results.
#include <gtest/gtest.h>

#include <algorithm>

#include "base/random.h"
#include "scheduler/simulation.h"

namespace isobit {
namespace {

constexpr int kPage = 64;

SchedulerLimits roomy(int seats = 16) {
  return {.step_tokens = 512,
          .seats = seats,
          .pools = {{{200}, {0}, {seats + 8}}},
          .page_tokens = kPage,
          .two_forms = true};
}

SchedulerLimits hybrid() {
  SchedulerLimits limits = roomy();
  limits.recurrent = true;
  return limits;
}

SchedulerLimits windowed(int window_pages) {
  SchedulerLimits limits = roomy();
  limits.window = 100;
  limits.pools[kWindowPages] = {window_pages};
  return limits;
}

std::vector<int32_t> text(int seed, int length, std::vector<int32_t> start = {}) {
  for (int i = 0; i < length; ++i) start.push_back(static_cast<int32_t>(random_bits(seed, i) % 1000));
  return start;
}

// Returns how many rows it took.
int64_t serve(Simulation& simulation, const std::vector<FakeRequest>& requests) {
  const int64_t before = simulation.counters().rows;
  for (const FakeRequest& request : requests) simulation.add(request);
  simulation.drain();
  return simulation.counters().rows - before;
}

TEST(Scheduler, ALongPromptDoesNotStallAStream) {
  Simulation simulation(hybrid());
  simulation.add({.prompt = text(0, 3), .max_new_tokens = 100});
  simulation.step();
  simulation.add({.prompt = text(1, 2000)});
  for (int step = 0; step < 4; ++step) {
    simulation.step();
    ASSERT_EQ(simulation.last_work().size(), 2);
    EXPECT_EQ(simulation.last_work()[0].position, 3 + step);
    EXPECT_EQ(simulation.last_work()[1].rows, 448);
  }
}

TEST(Scheduler, AnUrgentPromptOvertakesOneThatHasBegun) {
  Simulation simulation(roomy());
  simulation.add({.prompt = text(0, 2000)});
  simulation.step();
  const SequenceId urgent = simulation.add({.prompt = text(1, 100), .priority = -1});
  simulation.step();
  EXPECT_EQ(simulation.last_work()[0].id, urgent);
  EXPECT_TRUE(simulation.last_work()[0].reaches_end);
}

TEST(Scheduler, EndlessUrgentRequestsStarveNoOther) {
  for (const bool has_begun : {false, true}) {
    Simulation simulation(roomy(2));
    const SequenceId humble = simulation.add({.prompt = text(0, 2000), .max_new_tokens = 5, .priority = INT_MAX});
    if (has_begun) simulation.step();
    int steps = 0;
    for (; !simulation.finished().contains(humble); ++steps) {
      ASSERT_LT(steps, 40);
      for (int i = 1; i <= 2; ++i) simulation.add({.prompt = text(2 * steps + i, 512), .priority = -steps});
      simulation.step();
    }
    EXPECT_GT(simulation.finished().size(), 8) << "the urgent ones did not go first";
  }
}

TEST(Scheduler, TheLowestInRankIsPreemptedAndKeepsWhatThereIsRoomFor) {
  SchedulerLimits limits = roomy();
  limits.pools[kPages] = {8};
  Simulation simulation(limits);
  const SequenceId humble = simulation.add({.prompt = text(0, 10), .max_new_tokens = 300, .priority = 1});
  simulation.step();
  const SequenceId urgent = simulation.add({.prompt = text(1, 10), .max_new_tokens = 300});
  while (simulation.finished().empty()) simulation.step();
  EXPECT_TRUE(simulation.finished().contains(urgent));
  simulation.drain();
  EXPECT_EQ(simulation.scheduler().preemptions(), 1);
  EXPECT_EQ(simulation.counters().rows, 2 * 309 + kPage);
  EXPECT_TRUE(simulation.finished().contains(humble));
}

TEST(Scheduler, ChoicesShareOnePrefillWithOrWithoutTheCache) {
  for (SchedulerLimits limits : {roomy(), hybrid(), windowed(40)}) {
    for (const bool caches : {false, true}) {
      limits.caches_prefixes = caches;
      Simulation simulation(limits);
      EXPECT_EQ(
          serve(simulation, {{.prompt = text(0, 1000), .max_new_tokens = 3, .choices = 8, .scores_prompt = true}}),
          1000 + 8 * 2);
    }
  }
}

TEST(Scheduler, RequestsThatArriveTogetherShareTheirPrefix) {
  std::vector<FakeRequest> requests(10);
  for (int i = 0; i < 10; ++i) requests[i].prompt = text(i + 1, 200, text(0, 10 * kPage));
  for (const SchedulerLimits& limits : {roomy(), windowed(40), hybrid()}) {
    Simulation simulation(limits);
    // The first has passed the branch by the time that it is seen, so the second takes the snapshot.
    EXPECT_EQ(serve(simulation, requests), (limits.recurrent ? 2 : 1) * 10 * kPage + 10 * 200);
  }
}

TEST(Scheduler, ATurnComputesLittleMoreThanWhatIsNew) {
  constexpr int kOpening = 7;  // the template's, which the next turn drops
  for (const SchedulerLimits& limits : {roomy(), hybrid(), windowed(12)}) {
    Simulation simulation(limits);
    std::vector<int32_t> history = text(0, 1000);
    for (int turn = 1; turn < 30; ++turn) {
      const int added = 1 + turn * 37 % 90;
      history = text(turn, added, history);
      const int64_t rows = serve(simulation, {{.prompt = text(-1, kOpening, history), .max_new_tokens = 200}}) - 199;
      EXPECT_LE(rows, turn == 1 ? 2000 : added + 128) << "turn " << turn;
    }
  }
}

TEST(Scheduler, WindowedLayersHoldOnlyTheirWindow) {
  Simulation simulation(windowed(2 * 3));
  serve(simulation, {{.prompt = text(0, 1500), .max_new_tokens = 200}});
  simulation.add({.prompt = text(1, 100), .max_new_tokens = 1000});
  simulation.add({.prompt = text(2, 100), .max_new_tokens = 1000});
  simulation.step();
  EXPECT_EQ(simulation.scheduler().running(), 2);
  simulation.drain();
  EXPECT_EQ(simulation.scheduler().preemptions(), 0);
}

TEST(Scheduler, ALongPromptDoesNotFlushOthersWindows) {
  Simulation simulation(windowed(20));
  serve(simulation, {{.prompt = text(0, 500)}});
  serve(simulation, {{.prompt = text(1, 40 * kPage)}});
  EXPECT_EQ(serve(simulation, {{.prompt = text(0, 500)}}), 500 % kPage);
}

TEST(Scheduler, GeneratedPagesServeAPromptOnlyIfTheirBitsAreTheSame) {
  for (const bool two_forms : {false, true}) {
    SchedulerLimits limits = roomy();
    limits.two_forms = two_forms;
    Simulation simulation(limits);
    FakeRequest request{.prompt = text(0, 100), .max_new_tokens = 100};
    serve(simulation, {request});
    for (const uint64_t hash : simulation.finished().at(0).hashes) request.prompt.push_back(token_from(hash));
    serve(simulation, {request});
    EXPECT_EQ(simulation.counters().cached_tokens, two_forms ? 64 : 192);
  }
}

TEST(Scheduler, IdleEntriesStayWithinTheirBound) {
  SchedulerLimits limits = roomy();
  limits.pools[kPages].most_idle = 10;
  Scheduler scheduler(limits);
  int32_t highest = 0;
  for (int id = 0; id < 40; ++id) {
    const std::vector<int32_t> prompt = text(id, 4 * kPage);
    scheduler.add({.id = id, .prompt = prompt, .max_new_tokens = 1});
    highest = std::max(highest, std::ranges::max(scheduler.plan().work[0].pages));
    scheduler.remove(id);
  }
  EXPECT_EQ(highest + 1, 10 + 4);
}

}  // namespace
}  // namespace isobit
