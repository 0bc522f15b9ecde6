#include "scheduler/simulation.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

#include "base/error.h"
#include "base/sizes.h"

namespace isobit {
namespace {

constexpr int kPage = 4;
constexpr int kLongestPrompt = 40;
constexpr int kLongestOutput = 24;
constexpr int kRequests = 25;
constexpr int kSeeds = 400;

// Random traffic on a random model, with pools that barely hold one sequence.
class Scenario {
 public:
  Scenario(int seed, Bug bug) : random_(seed), limits_(random_limits(seed)), simulation_(limits_, one_in(2), bug) {}

  void run() {
    std::set<SequenceId> cancelled;
    while (requests_.size() < kRequests) {
      while (one_in(4)) {
        FakeRequest request = random_request();
        const SequenceId id = simulation_.add(request);
        requests_.emplace_back(id, std::move(request));
      }
      if (one_in(20) && !requests_.empty()) simulation_.cancel(*cancelled.insert(earlier().first).first);
      simulation_.step();
    }
    simulation_.drain();

    for (const auto& [id, request] : requests_) {
      for (int choice = 0; choice < request.choices; ++choice) {
        const auto found = simulation_.finished().find(id + choice);
        const bool finished = found != simulation_.finished().end();
        require(finished ? found->second == solo_run(request, choice, limits_) : cancelled.contains(id),
                "sequence {} differs from its solo run", id + choice);
      }
    }
  }

  const Simulation& simulation() const { return simulation_; }

 private:
  int below(int end) { return static_cast<int>(random_() % end); }
  bool one_in(int odds) { return below(odds) == 0; }
  const std::pair<SequenceId, FakeRequest>& earlier() { return requests_[below(static_cast<int>(requests_.size()))]; }

  SchedulerLimits random_limits(int seed) {
    const int seats = 1 + below(6);
    const int window = seed % 2 == 1 ? 1 + below(14) : 0;
    const bool recurrent = seed / 2 % 2 == 1;
    const int slack = one_in(3) ? 80 : 12;
    const auto pool = [&](int least, int more) {
      return PoolSize{least + below(more), one_in(4) ? below(8) : INT_MAX};
    };
    return {.step_tokens = seats + below(one_in(2) ? 20 : 100),
            .seats = seats,
            .pools = {pool((kLongestPrompt + kLongestOutput) / kPage, slack),
                      window > 0 ? pool(ceil_div(window - 1, kPage) + 1, slack) : PoolSize{},
                      pool(seats, recurrent ? 8 : 1)},
            .page_tokens = kPage,
            .window = window,
            .recurrent = recurrent,
            .two_forms = one_in(2),
            .caches_prefixes = !one_in(10)};
  }

  // Most begin as an earlier request did, or carry on from its answer.
  FakeRequest random_request() {
    FakeRequest request{.max_new_tokens = below(kLongestOutput + 1),
                        .choices = one_in(4) ? 2 + below(6) : 1,
                        .priority = one_in(3) ? below(3) - 1 : 0,
                        .salt = {one_in(6) ? 1 : 0},
                        .scores_prompt = one_in(6),
                        .may_stop = true};
    std::vector<int32_t>& prompt = request.prompt;
    if (!requests_.empty() && !one_in(4)) {
      const FakeRequest& other = earlier().second;
      prompt = other.prompt;
      for (const uint64_t hash : solo_run(other, 0, limits_).hashes) prompt.push_back(token_from(hash));
      prompt.resize(one_in(3) ? other.prompt.size() : 1 + below(static_cast<int>(prompt.size())));
    }
    for (int more = below(prompt.empty() || one_in(2) ? 16 : 1); more > 0 || prompt.empty(); --more) {
      prompt.push_back(below(kFakeVocabulary));
    }
    prompt.resize(std::min<size_t>(prompt.size(), kLongestPrompt));
    return request;
  }

  std::mt19937 random_;
  SchedulerLimits limits_;
  Simulation simulation_;
  std::vector<std::pair<SequenceId, FakeRequest>> requests_;
};

TEST(Simulation, EverySequenceEqualsItsSoloRunEndsOnceAndLeaksNothing) {
  for (int model = 0; model < 4; ++model) {
    int64_t preemptions = 0;
    int64_t cached_tokens = 0;
    int64_t forks = 0;
    for (int seed = model; seed < kSeeds; seed += 4) {
      Scenario scenario(seed, Bug::kNone);
      ASSERT_NO_THROW(scenario.run()) << "seed " << seed;
      preemptions += scenario.simulation().scheduler().preemptions();
      cached_tokens += scenario.simulation().counters().cached_tokens;
      forks += scenario.simulation().counters().forks;
    }
    EXPECT_GT(preemptions, 100) << "model " << model;
    EXPECT_GT(cached_tokens, 1000) << "model " << model;
    EXPECT_GT(forks, 100) << "model " << model;
  }
}

TEST(Simulation, CatchesEveryPlantedBug) {
  for (int bug = 1; bug <= static_cast<int>(Bug::kKeepsCancelledSequences); ++bug) {
    const auto run_all = [&] {
      for (int seed = 0; seed < kSeeds; ++seed) Scenario(seed, static_cast<Bug>(bug)).run();
    };
    EXPECT_THROW(run_all(), Error) << "bug " << bug;
  }
}

}  // namespace
}  // namespace isobit
