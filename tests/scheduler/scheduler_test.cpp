#include "scheduler/scheduler.h"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>
#include <utility>

#include "base/random.h"

namespace isobit {
namespace {

constexpr int kPage = 4;

// A model whose next token hashes all that a sequence reads through its page table and from its slot. As on a GPU,
// the host learns a token one step after the step that sampled it.
class Simulation {
 public:
  explicit Simulation(const SchedulerLimits& limits)
      : limits_(limits), scheduler_(limits), cache_(size_t{kPage} * limits.pages), slots_(limits.slots) {}

  void add(SequenceId id, int prompt_tokens, int new_tokens) {
    Sequence& sequence = live_[id] = {.prompt_tokens = prompt_tokens, .final_length = prompt_tokens + new_tokens};
    for (int i = 0; i < prompt_tokens; ++i) sequence.tokens.push_back(random_bits(id, i));
    scheduler_.add(id, prompt_tokens, new_tokens);
  }

  void cancel(SequenceId id) {
    if (live_.erase(id) > 0) scheduler_.remove(id);
  }

  void step() {
    std::map<SequenceId, uint64_t> sampled;
    std::set<int> slots;
    int rows = 0;
    bool seen_prompt = false;
    for (const Work& work : scheduler_.plan()) {
      const Sequence& sequence = live_.at(work.id);
      EXPECT_TRUE(slots.insert(work.slot).second);
      EXPECT_EQ(work.generated, work.position >= sequence.prompt_tokens);
      EXPECT_EQ(work.generated, work.position + work.rows > sequence.prompt_tokens);
      EXPECT_TRUE(work.generated ? !seen_prompt : work.position % limits_.chunk_tokens == 0);
      seen_prompt |= !work.generated;
      rows += work.rows;
      compute(work, sequence);
      if (work.reaches_end) sampled[work.id] = slots_[work.slot].last_sampled;
    }
    EXPECT_LE(rows, limits_.max_rows());
    for (const auto& [id, token] : std::exchange(in_flight_, sampled)) deliver(id, token);
  }

  bool idle() const { return live_.empty(); }
  const Scheduler& scheduler() const { return scheduler_; }
  const std::map<SequenceId, std::vector<uint64_t>>& finished() const { return finished_; }

 private:
  struct Sequence {
    int prompt_tokens;
    int final_length;
    std::vector<uint64_t> tokens;
  };

  struct Slot {
    uint64_t state;
    uint64_t last_sampled;
  };

  void compute(const Work& work, const Sequence& sequence) {
    const auto cached = [&](int position) -> uint64_t& {
      return cache_.at(work.pages[position / kPage] * kPage + position % kPage);
    };
    Slot& slot = slots_.at(work.slot);
    if (work.position == 0) slot.state = 0;
    for (int position = work.position; position < work.position + work.rows; ++position) {
      cached(position) = position < std::ssize(sequence.tokens) ? sequence.tokens[position] : slot.last_sampled;
      for (int key = 0; key <= position; ++key) slot.state = random_bits(slot.state, cached(key));
    }
    if (work.reaches_end) slot.last_sampled = slot.state;
  }

  void deliver(SequenceId id, uint64_t token) {
    const auto found = live_.find(id);
    if (found == live_.end()) return;
    Sequence& sequence = found->second;
    sequence.tokens.push_back(token);
    const bool stops = token % 23 == 0;
    if (!stops && std::ssize(sequence.tokens) < sequence.final_length) return;
    finished_[id] = sequence.tokens;
    cancel(id);
  }

  SchedulerLimits limits_;
  Scheduler scheduler_;
  std::vector<uint64_t> cache_;
  std::vector<Slot> slots_;
  std::map<SequenceId, Sequence> live_;
  std::map<SequenceId, uint64_t> in_flight_;
  std::map<SequenceId, std::vector<uint64_t>> finished_;
};

TEST(Scheduler, EverySequenceEqualsItsSoloRunAndLeaksNoPage) {
  constexpr int kSequences = 30;
  int64_t preemptions = 0;
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    const int slots = up_to(6);
    const SchedulerLimits limits{slots + up_to(20) - 1, slots, 14 + up_to(12), kPage, seed % 2 == 0 ? 1 : 8};
    Simulation busy(limits);
    std::vector<std::pair<int, int>> lengths;
    std::set<SequenceId> cancelled;
    for (int steps = 0; lengths.size() < kSequences || !busy.idle(); ++steps) {
      ASSERT_LT(steps, 5000) << "stuck";
      if (lengths.size() < kSequences && up_to(3) == 1) {
        lengths.emplace_back(up_to(30), up_to(30));
        busy.add(std::ssize(lengths) - 1, lengths.back().first, lengths.back().second);
      }
      if (up_to(25) == 1) busy.cancel(*cancelled.insert(up_to(kSequences) - 1).first);
      busy.step();
    }
    EXPECT_EQ(busy.scheduler().free_pages(), limits.pages);
    preemptions += busy.scheduler().preemptions();

    for (SequenceId id = 0; id < kSequences; ++id) {
      if (cancelled.contains(id) && !busy.finished().contains(id)) continue;
      Simulation solo({100, 1, 100, kPage, 1});
      solo.add(id, lengths[id].first, lengths[id].second);
      while (!solo.idle()) solo.step();
      EXPECT_EQ(busy.finished().at(id), solo.finished().at(id));
    }
  }
  EXPECT_GT(preemptions, 100);
}

TEST(Scheduler, ALongPromptDoesNotStallAStream) {
  Scheduler scheduler({.step_tokens = 32, .slots = 4, .pages = 100, .page_tokens = kPage, .chunk_tokens = 8});
  scheduler.add(0, 3, 100);
  scheduler.plan();
  scheduler.add(1, 200, 1);
  for (int step = 0; step < 8; ++step) {
    const std::vector<Work> plan = scheduler.plan();
    ASSERT_EQ(plan.size(), 2);
    EXPECT_EQ(plan[0].position, 3 + step);
    EXPECT_EQ(plan[1].rows, 24);
  }
}

}  // namespace
}  // namespace isobit
